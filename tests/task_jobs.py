"""For each task other than classification, a job of six steps on three ranks."""

from driving import PROJECT, write_job

SHORT = {"epochs": 1, "max_steps": 6, "batch_size": 9, "precision": "fp32"}
JOBS = {
    "video": {
        "data": {"root": "generated", "image_size": 16, "max_val_samples": 7},
        "video": {"frames": 4, "val_clips": 2},
        "model": {"name": "tiny_models:video_classifier"},
    },
    "detection": {
        "data": {
            "root": "generated",
            "image_size": 64,
            "train_sizes": [32, 96],
            "resize_every": 2,
            "max_val_samples": 7,
        },
        "detection": {"mosaic": 0.5, "min_score": 0},
        "model": {"name": "yolov4", "args": {"width": 0.03, "depth": 0.1}},
        "optimizer": {"lr": 0.001},
    },
    "segmentation": {
        "data": {"root": "generated", "image_size": 48, "max_val_samples": 7},
        "segmentation": {"scales": [0.5, 1], "flip": True},
        "model": {"name": "tiny_models:segmenter"},
    },
    "deblurring:Deblurring": {
        "workdir": str(PROJECT / "jobs"),
        "data": {"image_size": 16, "max_val_samples": 7},
        "task_args": {"width": 4},
    },
}


def job_of(task):
    common = {"task": task, "train": SHORT, "resources": {"ranks_per_node": 3}, "checkpoint": {"every_steps": 2}}
    return write_job("job.yaml", JOBS[task] | common)
