# A task of your own: a small U-Net learns to sharpen images, and is scored by PSNR. The task is in deblurring.py.
#
#   python -m launcher submit jobs/deblur.yaml --wait                      # trains on generated shapes
#   python -m launcher submit jobs/deblur.yaml data.root=/path/to/photos   # trains on any images in train/ and val/
name: deblur
task: deblurring:Deblurring
task_args: {blur: 1.5, width: 16}

data: {image_size: 64}
train: {epochs: 5, batch_size: 16}
optimizer: {name: adamw, lr: 0.002}
schedule: {name: cosine, warmup_epochs: 0.2}
