"""A script written for TF_CONFIG. With `--connect` it assigns that itself, as people do, and calls trainwire."""

import os
import sys

import tensorflow as tf

if "--connect" in sys.argv:
    import trainwire

    cluster = {"chief": ["node1:12345"], "worker": ["node2:12345"]}
    os.environ["TF_CONFIG"] = str({"cluster": cluster, "task": {"type": list(cluster)[int(os.environ["NODE_RANK"])]}})
    trainwire.connect()

strategy = tf.distribute.MultiWorkerMirroredStrategy()


def add_ranks():
    replica = tf.distribute.get_replica_context()
    return replica.all_reduce("SUM", replica.replica_id_in_sync_group + 1)


print(f"SUM {int(tf.function(lambda: strategy.run(add_ranks))())} of {strategy.num_replicas_in_sync}", flush=True)
