# python examples/fashion_cli.py fit --config configs/ddp.yaml
# Without GPUs, add: --trainer.accelerator cpu --trainer.devices 2 --trainer.precision 32-true
seed_everything: 0
trainer:
  accelerator: gpu
  devices: -1 # all GPUs
  num_nodes: 1
  strategy: ddp
  precision: 16-mixed
  max_epochs: 10
  default_root_dir: runs/ddp
  callbacks:
    - class_path: cj_lightning.LabelNoiseMonitor
      init_args: # all optional
        splits: [train, val]
        budget: 500 # flag the 500 samples of each split with the highest error probability
data:
  noise: 0.2 # injected for the example; 0 audits the published labels
  batch_size: 128 # on each GPU
