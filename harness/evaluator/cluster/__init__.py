"""The executor on a Ray cluster. docs/scale.md says how to use it.

In the driver: connection.py joins the cluster, actor_pool.py keeps an actor on each node and each GPU, and
executor.py hands them jobs. In an actor: host.py runs local.py's stages on what bundle.py has brought.

Builds are calls to a node's actor, and not Ray tasks, because each needs a fork server with torch imported.
That takes seconds to start and much memory, so a node has one for all its builds and one for each GPU.

Limits:
- A run uses the nodes that are there or join, and never asks Ray's autoscaler for more.
- Every binary passes through the driver, which bounds the size of one run.
- A judge compiles what its builder could not: a kernel that the dry run did not reach, an extension with a
  `native` flag, and Triton 3.6's launcher if the builder has no NVIDIA driver.
- --resume looks at the driver's files, so a row that read a file which only the nodes have is judged again.
- When the head is lost, Ray ends the driver, even if that is a service.
"""
