"""Other projects' kinds, for tests that play their controllers."""

from support.waiting import wait_for


def resource(kind):
    """The API's name for a kind, which is written after its apiVersion."""
    version, _, name = kind.rpartition("/")
    return f"{version}/{name.lower()}s".removeprefix("v1/")


def define(api, kind):
    """Installs a CRD that takes any object, unless the kind is known."""
    if api.call("GET", resource(kind)):
        return
    (group, version, plural), name = resource(kind).split("/"), kind.rpartition("/")[2]
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": name, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    api.create(
        "customresourcedefinitions", {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    )
    wait_for(lambda: api.call("GET", resource(kind)))
