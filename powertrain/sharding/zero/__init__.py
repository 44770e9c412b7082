"""What the strategies on DeepSpeed, FairScale and ColossalAI hold.

``ShardedOptimizer`` starts, steps and stops such a library. It is given one of two helpers for the model's weights:
``ReplicatedWeights`` for ZeRO 1 and 2, or ``BlockGatherer`` for ZeRO 3. Each has a protocol that says what it needs of
the library.
"""
