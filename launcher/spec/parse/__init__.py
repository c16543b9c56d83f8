"""Reading job files and `KEY=VALUE` overrides, and writing a job back as YAML."""
