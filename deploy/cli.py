"""The `kvlane` command. Each command imports its code only when it runs, so --help stays quick."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from ..proto.errors import UserError
from ..proto.secret import SECRET_VARIABLE
from ..router.settings import RouterSettings
from ..workers.launch import DEFAULT_MODEL

if TYPE_CHECKING:
    from rich.console import Console

DEFAULTS = RouterSettings()

app = typer.Typer(
    help="Prompt caching for a fleet of vLLM workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
bench = typer.Typer(help="Measure kvlane.", no_args_is_help=True)
app.add_typer(bench, name="bench")

Host = Annotated[str, Option(help="Address to listen on. Any but loopback needs --api-key.")]
Port = Annotated[int, Option(min=0, max=65535, help="Port to listen on; 0 takes a free one.")]
ApiKeys = Annotated[
    list[str] | None,
    Option(
        "--api-key",
        envvar="KVLANE_API_KEYS",
        metavar="[TENANT:]KEY",
        help="A key that clients must send; repeat for more. Tenants share no cache.",
    ),
]
Policy = Annotated[str, Option(help="cost, consistent-hash, least-loaded or round-robin.")]
MaxBody = Annotated[str, Option(metavar="SIZE", help="Largest request body.")]
QueueTimeout = Annotated[float, Option(min=0, metavar="SECONDS", help="Longest wait for room on a worker.")]
WorkerTimeout = Annotated[float, Option(min=1, metavar="SECONDS", help="Longest silence from a worker in a request.")]
Certificate = Annotated[str | None, Option(metavar="FILE", help="Serve HTTPS with this PEM certificate.")]
PrivateKey = Annotated[str | None, Option(metavar="FILE", help="The certificate's private key.")]


@app.command()
def demo() -> None:
    """Start a stack, play an agent's conversation, and show where each turn's prompt came from."""
    from . import demo, services, stack

    plan = stack.plan_for_this_machine(DEFAULT_MODEL, 2, 512 << 20, ["--kv-cache-memory-bytes=512M"])
    if not services.run_until_signal(demo.play(plan, _console())):
        raise typer.Exit(130)


@app.command()
def up(
    context: typer.Context,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL] [-- VLLM FLAGS]",
            help="A Hugging Face name or a folder; by default SmolLM2 135M. Flags after -- go to vllm serve.",
        ),
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, max=256, help="By default one for each GPU, or two on the CPU.")
    ] = None,
    dram: Annotated[
        str | None, Option(metavar="SIZE", help="Size of the shared KV pool. By default half the spare memory.")
    ] = None,
    host: Host = DEFAULTS.host,
    port: Port = DEFAULTS.port,
    api_keys: ApiKeys = None,
    policy: Policy = DEFAULTS.policy,
    max_body: MaxBody = "64MB",
    queue_timeout: QueueTimeout = DEFAULTS.queue_timeout_s,
    worker_timeout: WorkerTimeout = DEFAULTS.worker_timeout_s,
    ssl_certfile: Certificate = None,
    ssl_keyfile: PrivateKey = None,
) -> None:
    """Run a router, a KV store and vLLM workers on this machine."""
    from . import services, stack
    from .units import parse_size

    flags = list(arguments or ())
    model = flags.pop(0) if flags and not flags[0].startswith("-") else DEFAULT_MODEL
    if flags and not flags[0].startswith("-"):
        raise UserError(f"Unexpected argument {flags[0]!r}. Give one model, and any vLLM flags after --.")
    settings = _router_settings(context.params, [])
    plan = stack.plan_for_this_machine(model, workers, None if dram is None else parse_size("--dram", dram), flags)
    services.run_until_signal(stack.serve(plan, settings, _console()))


@app.command()
def router(
    context: typer.Context,
    workers: Annotated[
        list[str] | None, Option("--worker", metavar="[NAME=]URL", help="A running vLLM server; repeat for more.")
    ] = None,
    host: Host = DEFAULTS.host,
    port: Port = DEFAULTS.port,
    api_keys: ApiKeys = None,
    policy: Policy = DEFAULTS.policy,
    max_body: MaxBody = "64MB",
    queue_timeout: QueueTimeout = DEFAULTS.queue_timeout_s,
    worker_timeout: WorkerTimeout = DEFAULTS.worker_timeout_s,
    ssl_certfile: Certificate = None,
    ssl_keyfile: PrivateKey = None,
) -> None:
    """Run the router alone, in front of vLLM servers. If they have an --api-key, set KVLANE_SECRET to it."""
    from . import services

    if not workers and not os.environ.get(SECRET_VARIABLE):
        raise UserError("Name the vLLM servers, as in: kvlane router --worker http://127.0.0.1:8001")
    services.run_router(_router_settings(context.params, workers or []))


@bench.command("router")
def bench_router(
    apis: Annotated[str, Option(help="APIs to measure.")] = "chat,completions,responses,messages",
    sizes: Annotated[list[int] | None, Option("--kb", min=1, max=50_000, help="A body size; repeat for more.")] = None,
    peers: Annotated[str, Option(help="Routers to compare with, or none.")] = "smg,sglang-router,vllm-router",
    seconds: Annotated[float, Option(min=0.1, max=600, help="Length of each of a case's three rounds.")] = 1.5,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure CPU a request, added latency and memory, beside other routers, on mock workers."""
    import msgspec
    import uvloop

    from ..benchmarks import router_cost

    cases = router_cost.cases_for(apis.split(","), sizes or [1, 100, 500])
    names = [] if peers == "none" else peers.split(",")
    results = uvloop.run(router_cost.measure(cases, names, seconds, lambda line: typer.echo(line, err=True)))
    if as_json:
        typer.echo(msgspec.json.encode(results))
    else:
        console = _console()
        console.width = max(console.width, 160)
        console.print(router_cost.table_of(results))


def _router_settings(options: dict[str, Any], workers: list[str]) -> RouterSettings:
    """From the options that `up` and `router` share."""
    from .units import parse_size

    return RouterSettings(
        workers=workers,
        api_keys=list(options["api_keys"] or ()),
        max_body_bytes=parse_size("--max-body", options["max_body"]),
        queue_timeout_s=options["queue_timeout"],
        worker_timeout_s=options["worker_timeout"],
        secret=os.environ.get(SECRET_VARIABLE, "").strip() or None,
        **{name: options[name] for name in ("host", "port", "policy", "ssl_certfile", "ssl_keyfile")},
    )


def _console() -> "Console":
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def main() -> None:
    try:
        app(prog_name="kvlane")
    except UserError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
