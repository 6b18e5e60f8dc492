"""Prints the API reference, from the docstrings: `python docs/make_api.py > docs/api.md`."""

import re
from pathlib import Path

import griffe
import griffe2md

ROOT = Path(__file__).parents[1]
NEEDING_THE_TRAIN_EXTRA = ["Translator", "train_translator"]
STYLE = griffe2md.default_config | {
    "heading_level": 3,
    "line_length": 110,
    "members_order": "source",
    "show_bases": False,
    "summary": False,
}

package = griffe.load(
    "fusedformer", search_paths=[ROOT], docstring_parser="google", docstring_options={"warnings": False}
)
names = [name for name in [*package.exports, *NEEDING_THE_TRAIN_EXTRA] if not package[name].is_module]
sections = {
    "Ops": [name for name in names if re.search(r"\.(ops|kernels)\.", package[name].canonical_path)],
    "Swapping": [name for name in names if ".adapters." in package[name].canonical_path],
    "The model": [name for name in names if ".transformer." in package[name].canonical_path],
    "The optimiser": ["optim.AdamW"],
    "The translator": NEEDING_THE_TRAIN_EXTRA,
    "Testing": [f"testing.{name}" for name in package["testing"].exports],
}
if missing := set(names).difference(*sections.values()):
    raise SystemExit(f"no section holds {missing}")


def render(name: str) -> str:
    documented = package[name]
    members = documented.all_members if name == "Transformer" else documented.members  # its kin inherit the same
    public = {key: member for key, member in members.items() if not key.startswith("_")} if documented.is_class else {}
    fields = [member for member in public.values() if member.is_attribute and member.annotation]
    fields = [field.lines[0].strip() for field in fields if field.lines[0].strip().startswith(f"{field.name}:")]
    style = {"members": [key for key, member in public.items() if member.docstring]}
    text = griffe2md.render_object_docs(
        documented, STYLE | style | {"merge_init_into_class": not fields}, format_md=True
    )
    if fields:  # as they are written, since their comments describe them
        text = text.replace("\n", "\n".join(["\n", "```py", *fields, "```\n"]), 1)
    text = re.sub(r"\[([\w.]+)\]\(#[\w.]+\)", r"\1", text)  # links to types, which this page does not hold
    return text.replace("`fusedformer.", "`ff.").replace("```python", "```py")  # the tests run `python` blocks


print("# API reference\n")
print("Made from the docstrings by `docs/make_api.py`. `ff` is `import fusedformer as ff`.")
print("`ff.nn` has torch.nn's own signatures, and `ff.reference` those of the ops and the model.")
for title, members in sections.items():
    print(f"\n## {title}", *(render(name).strip() for name in members), sep="\n\n")
