"""Options that pruning or quantizing could not honour."""

from collections.abc import Iterator

from launcher.spec.compressing import Compress
from launcher.spec.job import Job

USED = {
    None: (),
    "csgd": ("residuals", "keep_flops", "keep_width", "epochs", "strength", "tolerance"),
    "aofp": ("residuals", "keep_flops", "epochs", "threshold", "interval", "delay"),
    "magnitude": ("residuals", "keep_flops", "keep_width"),
    "qat": (),
}


def compress_conflicts(job: Job) -> Iterator[tuple[str, str]]:
    options, method = job.compress, job.compress.method
    for name, field in Compress.model_fields.items():
        if name not in ("method", "force", *USED[method]) and getattr(options, name) != field.default:
            remedy = f"would do nothing for {method}. Remove it, or write null." if method else "needs compress.method."
            yield f"compress.{name}", remedy
    if method is None:
        return
    if job.model.weights is None and not options.force:
        yield (
            "model.weights",
            f"is missing, but {method} starts from a trained model. Give a run, a file or pretrained.",
        )
    if job.model.inplace_abn:
        yield "model.inplace_abn", f"cannot go with {method}, which needs plain batch norms. Remove one."
    if options.prunes:
        yield from _of_pruning(job)
    elif job.task == "video":
        yield "compress.method", "is qat, which has no int8 form of a video model's 3D convolutions. Prune it instead."
    elif job.train.precision not in ("auto", "fp32"):
        yield "train.precision", "would round what qat rounds itself. Use auto or fp32."


def _of_pruning(job: Job) -> Iterator[tuple[str, str]]:
    options = job.compress
    if (options.keep_flops is None) == (options.keep_width is None):
        other = "" if options.method == "aofp" else ", or compress.keep_width, but not both"
        yield "compress.keep_flops", f"says how much to leave. Give a fraction such as 0.65{other}."
    if (options.epochs or 0) > job.train.epochs:
        yield "compress.epochs", f"is more than the {job.train.epochs} of train.epochs, which include it. Raise those."
    if job.optimizer.masks:
        yield "optimizer.masks", "would not fit the pruned model. Remove them."
    if options.method != "csgd":
        return
    if job.optimizer.name not in ("sgd", "nesterov", "apex-sgd"):
        yield "optimizer.name", f"is {job.optimizer.name}, with which csgd's clusters would not merge. Use sgd."
    if job.optimizer.freeze:
        yield "optimizer.freeze", "would keep csgd's clusters from merging. Remove it."
    if 0 in job.optimizer.multipliers.values():
        yield "optimizer.multipliers", "has a 0, which would keep csgd's clusters from merging. Remove it."
    if job.train.precision == "fp16-pure":
        yield "train.precision", "is fp16-pure, which is too coarse for csgd's clusters to merge. Use fp16-master."
