import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def test_imports_follow_the_table_in_the_architecture_page():
    table = (CHECKOUT / "docs/architecture.md").read_text(encoding="utf-8").split("| In `netvlad/`")[1].split("\n\n")[0]
    order = [name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)/?`", row.split("|")[1])]
    for file in (CHECKOUT / "netvlad").rglob("*.py"):
        own = file.relative_to(CHECKOUT / "netvlad").parts[0].removesuffix(".py")
        if not own.startswith("__"):
            imported = set(re.findall(r"from netvlad\.(\w+)", file.read_text(encoding="utf-8")))
            assert imported <= set(order[: order.index(own) + 1]), file
