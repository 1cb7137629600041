"""The command, with rank 1 sampling slowly in its second round: $PAUSE seconds for each token."""

import os
import sys
import time
from pathlib import Path

from shardq.finetune import main
from shardq.finetune.rl import rollouts

complete = rollouts.complete


def complete_slowly(model, prompts, settings, on_step, places):
    def pause():
        if settings.seed == 1 and os.environ["RANK"] == "1":
            Path(os.environ["SAMPLING"]).touch()
            time.sleep(float(os.environ["PAUSE"]))
        return on_step()

    return complete(model, prompts, settings._replace(stop_tokens=()), on_step=pause, places=places)


rollouts.complete = complete_slowly
sys.exit(main())
