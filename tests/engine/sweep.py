"""Odd requests, made from a server's own OpenAPI description, so that no field is left out."""

import copy
import itertools
import json

ODD = [
    *(None, True, False, "", " ", "\x00", "\ud800", "a\udfffb", "é" * 300, "</s>", "<image>"),
    *("-1", "auto", "none", "required", "left", "{", "../x", "%s{0}\r\nX: y"),
    *(0, 1, -1, -2, 2, 7, 255, 319, 320, 2**31 - 1, 2**31, 2**63 - 1, 2**63, 2**64, -(2**63) - 1),
    *(0.5, -0.0, 1e-46, 1e-38, 3e38, 1e39, -1e39, 1e308, float("nan"), float("inf")),
    *([], [[]], [None], [""], ["a", "a"], [0], [-1], [320], [2**31], [2**64], [[0], [1]], [{}]),
    *({}, {"": ""}, {"1": 1e39}, {"320": 1}, {"-1": 1}, {"a": 2**64}, {"type": "x"}, {"a": {}}),
]


class Sweep:
    def __init__(self, description, rng):
        self._schemas, self._rng = description["components"]["schemas"], rng
        self._paths = description["paths"]

    def _choices(self, schema):
        if "$ref" in schema:
            return self._choices(self._schemas[schema["$ref"].rpartition("/")[2]])
        options = schema.get("anyOf") or schema.get("oneOf")
        return [one for option in options for one in self._choices(option)] if options else [schema]

    def value(self, schema, depth=0):
        """Mostly of the right shape, so that it gets past the first check."""
        rng = self._rng
        shapes = [one for one in self._choices(schema) if one.get("type") != "null"]
        if depth > 4 or not shapes or rng.random() < 0.15:
            return rng.choice(ODD)
        shape = rng.choice(shapes)
        if "const" in shape or "enum" in shape:
            return rng.choice(shape.get("enum") or [shape["const"]])
        if "properties" in shape:
            required = shape.get("required", ())
            return {
                name: self.value(field, depth + 1)
                for name, field in shape["properties"].items()
                if name in required or rng.random() < 0.3
            }
        if shape.get("type") == "array":
            return [self.value(shape.get("items", {}), depth + 1) for _ in range(rng.randint(0, 3))]
        kinds = {"integer": (int,), "number": (int, float), "string": (str,), "boolean": (bool,)}
        kind = (kinds | {"object": (dict,)}).get(shape.get("type"))
        return rng.choice([odd for odd in ODD if not kind or type(odd) in kind])

    def routes(self):
        return [(method, path) for path, methods in self._paths.items() for method in methods]

    def fields(self, method, path):
        content = self._paths[path][method].get("requestBody", {}).get("content", {})
        shapes = [one for kind in content.values() for one in self._choices(kind["schema"])]
        return {name: field for one in shapes for name, field in one.get("properties", {}).items()}

    def requests(self, good):
        """For ever: each field of each route in turn, on a body from `good` if it has one."""
        rng = self._rng
        targets = [
            (method, path, name)
            for method, path in self.routes()
            for name in self.fields(method, path) or [None]
        ]
        print(f"{len(targets)} fields on {len(self.routes())} routes")
        rng.shuffle(targets)
        for method, path, name in itertools.cycle(targets):
            fields, body = self.fields(method, path), copy.deepcopy(good.get(path, {}))
            for changed in [name, *rng.sample([*fields], rng.choice([0, 0, 1]))] if name else ():
                body[changed] = self.value(fields[changed])
            yield method, path, body if name else rng.choice(ODD)


def as_json(body):
    return {"data": json.dumps(body), "headers": {"Content-Type": "application/json"}}
