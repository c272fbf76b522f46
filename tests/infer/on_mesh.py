"""What the ranks of a test run. They import this module, so it leaves transformers out."""

from snakelm.checkpoint.detect import find_model
from snakelm.infer.batch import complete_greedily
from snakelm.parallel.mesh import open_mesh


def complete_on_mesh(folder, prompts, layout):
    with open_mesh(layout, "cpu", folder.parent) as mesh:
        return complete_greedily(find_model(folder).open(), prompts, mesh, 6, batch_size=1)
