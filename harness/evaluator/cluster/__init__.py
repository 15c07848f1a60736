"""The executor on a Ray cluster. docs/scale.md says how to use it.

In the driver: connection.py joins the cluster, actor_pool.py keeps an actor on each node and each GPU, and
executor.py hands them jobs. In an actor: host.py runs local.py's stages on what bundle.py has brought.
"""
