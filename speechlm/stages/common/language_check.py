from speechlm.config.model import family_of
from speechlm.stages.common.workspace import Workspace


def check_languages(workspace: Workspace) -> None:
    family = family_of(workspace.config.model)
    for use in [] if workspace.kept else workspace.train + workspace.valid:
        for part in workspace.parts(use):
            name = f"{use.set_name}/{part.table}"
            family.check_table(part, workspace.dump / name, workspace.data / name)
