"""The guide, from its file of conversations to a chat in both libraries, with a tiny model in place of SmolLM2."""

import io

from pcformer.cli.main import main
from tests.test_docs import DOCS, SHELLS, blocks, commands, shown_file

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_guide_leads_to_the_same_reply_in_both_libraries(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    printed = {}
    for block in blocks(DOCS / "how-to/conversations.md"):
        if path := shown_file(block):
            path.write_text(block.content, encoding="utf-8")
        for before, arguments in commands(block.content.replace(PUBLISHED, str(model))) if block.info in SHELLS else []:
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(" ".join(before[1:-1]).encode())))
            # Random weights need more steps to learn how a reply ends.
            main(
                [
                    *arguments,
                    *(["--train.steps=60", "--train.lr=0.03", "--log.report=false"] if arguments[0] == "fit" else []),
                ]
            )
            printed[arguments[0]] = capsys.readouterr().out
        if block.info == "py":
            exec(block.content, {})
            break
    assert printed["chat"].startswith("In one word: ")
    assert capsys.readouterr().out == printed["chat"]
