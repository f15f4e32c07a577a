# python examples/fashion_cli.py fit --config configs/single_device.yaml
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 10
  default_root_dir: runs/single_device
  callbacks:
    - class_path: cj_lightning.LabelNoiseMonitor
data:
  noise: 0.2 # injected for the example; 0 audits the published labels
