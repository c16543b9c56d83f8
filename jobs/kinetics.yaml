# R(2+1)D-18 on Kinetics-400, or on any videos in train/CLASS/ and val/CLASS/. It needs the extra `video`.
#
#   KINETICS_DIR=/path/to/kinetics python -m launcher submit jobs/kinetics.yaml
#
# torchvision publishes 67.463% top-1 for this model. That score has not been reproduced with this file.
name: kinetics
task: video

resources: {nodes: 1, gpus_per_node: 8, time: 24:00:00}
data:
  root: ${KINETICS_DIR}
  image_size: 112           # Frames are scaled to 128 x 171, and then cropped to this size.
video: {frames: 16, frame_rate: 15, train_clips: 5, val_clips: 5}
model: {name: r2plus1d_18}
train: {epochs: 45, batch_size: 192, micro_batch_size: 24}
optimizer: {name: sgd, lr: 0.01, lr_batch: 24, momentum: 0.9, weight_decay: 1e-4}
schedule: {name: multistep, warmup_epochs: 10, milestones: [20, 30, 40], gamma: 0.1}
