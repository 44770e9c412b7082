"""Lets the user's code see full tensors on ``fsdp``, ``tp`` and ``pp``, while each rank holds only shards.

A strategy holds a ``UserView`` (weights, gradients and optimizer state) and ``UserHooks``. While the user's code runs,
the view has the ``ShardGuard`` give each shard the class ``Sharded``, whose operations go to the ``Dispatcher``.
"""
