"""The command, with rank 1 asleep for good in its third step."""

import os
import sys
import time

from shardq.finetune import main
from shardq.finetune.run.step import Stepper

train = Stepper.train


def train_or_hang(self, sequences, rate, step):
    if step == 3 and os.environ["RANK"] == "1":
        time.sleep(3600)
    return train(self, sequences, rate, step)


Stepper.train = train_or_hang
sys.exit(main())
