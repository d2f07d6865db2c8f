"""`gacc generate`: continue prompts with a run's model."""

from gacc.launcher.commands import writing

_DESCRIPTION = """Continue a prompt with a run's model. For a chat model, the prompt is a user's message.

  gacc generate runs/mine --prompt "Once upon a time"
  gacc generate latest --prompt "Who are you?" --system "Be brief." --temperature 0.7"""


def main(argv: list[str]) -> int:
    parser = writing.parser("generate", _DESCRIPTION)
    parser.add_argument(
        "--prompt", type=writing.text, action="append", required=True, metavar="TEXT", help="may be given several times"
    )
    args = parser.parse_args(argv)

    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    writer, _ = writing.load(args, "generate", needs_turns="--system" if system else None)
    streams = [writer.write([*system, {"role": "user", "content": prompt}]) for prompt in args.prompt]
    for prompt, stream in zip(args.prompt, streams, strict=True):
        writing.Reply(prompt, args).show(stream)
    return 0
