#!/bin/bash
# Submit it as: sbatch train.sbatch train.py --your --arguments
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm kills all that a script has started once the script ends, so the script must outlive SIGTERM.
trap : TERM

trainwire run --max-restarts 3 "$@"
code=$?

# 75 says that the run stopped at a checkpoint before the time limit. It resumes when the job starts again.
if [ $code -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
