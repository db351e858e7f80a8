# submitit's default is a timeout of one hour, with no requeue.
defaults:
  - submitit_slurm

timeout_min: 240
max_num_timeout: 20
cpus_per_task: 4
