"""`helm template` and `helm lint` through Helm's library, for machines without the program.

Run as `helm_engine.py COMMAND CHART RELEASE NAMESPACE` with JSON values on stdin. It is a process
of its own because it loads the Go runtime.
"""

import json
import sys

import helm_python


def main(command, path, release, namespace):
    values = json.load(sys.stdin)
    if command == "lint":
        report = helm_python.lint(path, values, strict=True)
        sys.exit("\n".join(report["errors"] or []) or None)
    with helm_python.Chart.load(path) as chart:
        chart.validate_schema(values)
        files = chart.render(values, name=release, namespace=namespace)
    print("\n---\n".join(text for name, text in files.items() if name.endswith(".yaml")))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except helm_python.HelmError as error:
        sys.exit(str(error))
