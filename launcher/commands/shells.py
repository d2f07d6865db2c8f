"""Each shell's completion script, and its quoting. A line is only ever split, never evaluated."""

import contextlib
import re
import shlex
import sys

SCRIPTS = {
    "bash": """\
_gacc() {
    local each line=${COMP_LINE:0:COMP_POINT}
    COMPREPLY=()
    while IFS= read -r each; do
        COMPREPLY+=("$each")
    done < <(ASK --line="$line" --kept="${line%"$2"}" 2>/dev/null)
}
complete -o nospace -F _gacc gacc
""",
    "zsh": """\
_gacc() {
    local -a found
    found=(${(f)"$(ASK --line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX" 2>/dev/null)"})
    compset -P 1 '*=' && found=(${found#*=})
    compset -P 1 '~/' && found=(${found#'~/'})
    compadd -S '' -- ${(M)found:#*[.=/]}
    compadd -- ${found:#*[.=/]}
    (( compstate[nmatches] ))
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _gacc gacc
""",
    "fish": """\
function __gacc_complete
    ASK --line=(commandline --current-process --cut-at-cursor | string collect) 2>/dev/null
end
complete --command gacc --no-files --arguments '(__gacc_complete)'
""",
}
"""`ASK` stands for the command that prints the completions."""


def script(shell: str) -> str:
    # -P keeps the working directory off the import path, so that pressing Tab runs no file that lies there.
    return SCRIPTS[shell].replace("ASK", f"{shlex.quote(sys.executable)} -P -m gacc.launcher completion {shell}")


def split(line: str) -> tuple[list[str], str]:
    """The words of an unfinished line, of which the last may be empty, and the quote that is still open, if any."""
    # Each way of closing the line is tried. The added `_` keeps an empty last word.
    for quote in ("", "'", '"'):
        with contextlib.suppress(ValueError):
            *words, last = shlex.split(line.replace("\\\n", "") + f"_{quote}")
            return [*words, last[:-1]], quote
    return [""], ""


def for_bash(candidate: str, kept: str) -> str:
    """A completion as bash inserts it after `kept`: the line up to its last space, `=`, `:` or open quote."""
    words, quote = split(kept)
    text = candidate.removeprefix(words[-1])
    if quote == "'":
        return text.replace("'", "'\\''")
    if quote:
        return re.sub(r'([$`"\\])', r"\\\1", text).replace("!", '"\\!"')
    escaped = re.sub(r"(?!^~/)([^\w/.,=:+@%-])", r"\\\1", text)
    is_whole = not text.endswith((".", "=", "/"))
    return f"{escaped} " if is_whole else escaped
