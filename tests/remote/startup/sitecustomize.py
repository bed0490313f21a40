"""Keeps Ray from looking for accelerators, which each of its processes does on `import ray`.

The look loads vendors' libraries and, on finding a TPU, asks a cloud's metadata server about it.
Ray has no setting for this. Python runs this file at start-up when its folder is on PYTHONPATH.
"""

import sys
from importlib.machinery import PathFinder


class NoAccelerators:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "ray._private.accelerators":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_blind(module):
            load(module)
            blind(module)

        spec.loader.exec_module = load_and_blind
        return spec


def blind(accelerators):
    for manager in accelerators.get_all_accelerator_managers():
        manager.get_current_node_num_accelerators = staticmethod(lambda: 0)


if "ray._private.accelerators" in sys.modules:
    blind(sys.modules["ray._private.accelerators"])
else:
    sys.meta_path.insert(0, NoAccelerators)
