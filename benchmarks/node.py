"""A Ray node of one core for the head at the given address. `ray start` joins no head under the loopback settings."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

ports = dict.fromkeys(("node_manager_port", "min_worker_port", "max_worker_port"), 0)
settings = RayParams(gcs_address=sys.argv[1], num_cpus=1, dashboard_agent_listen_port=None, **ports)
node = Node(settings, head=False)
print("Ray runtime started", flush=True)
signal.pause()
