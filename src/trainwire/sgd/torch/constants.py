"""Keys of the `info` that an operator is given, and the values of `scheduler_step_freq`."""

NUM_STEPS = "__num_steps__"
USE_FP16 = "__use_fp16__"
SCHEDULER_STEP_BATCH = "batch"
SCHEDULER_STEP_EPOCH = "epoch"
SCHEDULER_STEP_MANUAL = "manual"
