"""Types that cover both Lightning distributions."""

import lightning.pytorch as unified
import pytorch_lightning as standalone

type Trainer = unified.Trainer | standalone.Trainer
type LightningModule = unified.LightningModule | standalone.LightningModule
