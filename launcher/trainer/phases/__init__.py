"""The phases of a run. A run that prunes has two, pruning and then fine-tuning. Any other run has one."""

from launcher.data.sampler import TrainSampler
from launcher.runtime.checkpoint.format import Checkpoint
from launcher.runtime.checkpoint.saver import PRUNING
from launcher.runtime.stop_request import StopRequest
from launcher.trainer.phases.compression import FineTuning
from launcher.trainer.phases.phase import Phase
from launcher.trainer.phases.pruning import Pruning
from launcher.trainer.phases.quantizing import Quantizing
from launcher.trainer.rank_context import RankContext


def start_phase(rank: RankContext, sampler: TrainSampler, restored: Checkpoint | None, stop: StopRequest) -> Phase:
    """Set up the phase that continues from the checkpoint `restored`, or the job's first phase if there is none."""
    if restored.phase == PRUNING if restored else rank.job.compress.prunes:
        return Pruning(rank, sampler, restored, stop)
    if rank.job.compress.method == "qat":
        return Quantizing(rank, restored, stop)
    return FineTuning(rank, restored, stop) if rank.job.compress.method else Phase(rank)
