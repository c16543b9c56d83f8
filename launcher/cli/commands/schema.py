"""`launcher schema`."""

import json

from launcher.spec.schema import job_schema


def schema() -> None:
    """Print a JSON Schema of job and site files, for an editor."""
    print(json.dumps(job_schema(), indent=1))
