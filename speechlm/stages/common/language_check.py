"""Stage 2's check that Whisper has a token for each language that it is to be trained on."""

from speechlm.errors import UserError
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.languages import whisper_code
from speechlm.stages.common.workspace import Workspace


def check_languages(workspace: Workspace) -> None:
    if workspace.kept:
        return
    for use in workspace.train + workspace.valid:
        for part in workspace.parts(use):
            if not workspace.config.tokenizers[part.tokenizer].IS_LANGUAGE:
                continue
            table = SortedTable(workspace.dump / use.set_name / part.table)
            for language, key in {value: key for key, value in table.rows()}.items():
                if language and whisper_code(language) is None:
                    raise UserError(
                        f"{workspace.data / use.set_name / part.table} gives {key} the language "
                        f"{language!r}, which Whisper does not know. Correct it, or train under "
                        "a language that Whisper knows: --set model.whisper.language=CODE"
                    )
