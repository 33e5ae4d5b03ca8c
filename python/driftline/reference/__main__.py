"""The reference worker. The native command starts it with a socket as descriptor 3."""

import gc
import os
import socket

from driftline.reference.server import serve

gc.set_threshold(100_000)  # importing PyTorch makes millions of objects and no garbage
serve(socket.socket(fileno=3))
os._exit(0)
