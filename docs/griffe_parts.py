"""For the reference: show each method that `Client` has from a part as that method."""

from copy import copy
from typing import Any

import griffe


class MethodsOfParts(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.name != "perdure":
            return
        client = pkg["Client"].final_target
        for name, member in list(client.members.items()):
            value = getattr(member, "value", None)
            if isinstance(value, griffe.ExprCall) and str(value.function) == "_of_part":
                method = pkg.modules_collection[value.arguments[1].canonical_path]
                client.set_member(name, copy(method))
