"""The page, in real Chromium, before a real router."""

import json
import re
import shlex
import shutil

import pytest
from aiohttp import web
from playwright.sync_api import expect, sync_playwright

from kvlane.benchmarks.mock_replies import whole_reply
from support.processes import wait_for
from support.router_process import CHAT, SECRET
from support.scripted_worker import ScriptedWorker

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=window.ran=1></script><!--<script>"
TURNS = [(1000, 0), (2000, 992), (3000, 0), (4000, 2992)]  # prompt and cached tokens; the third misses

expect.set_options(timeout=20_000)


class ReportingWorker(ScriptedWorker):
    """Reports the prompt and cached tokens that it is told to."""

    usage = (0, 0)

    async def _generate(self, request, tokens, streams):
        return web.json_response(whole_reply("chat", *self.usage, 3))


@pytest.fixture
def worker():
    worker = ReportingWorker(models=("mock", MARKUP))
    yield worker
    worker.stop()


@pytest.fixture
def router(start_router, worker):
    return start_router([worker])


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--no-first-run"])


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test if that logs an error or asks for anything from elsewhere."""
    contexts, problems = [], []

    def visit(url, tolerated="(?!)", **options):
        def note(problem):
            if not re.search(tolerated, problem):
                problems.append(problem)

        contexts.append(browser.new_context(**options))
        page, home = contexts[-1].new_page(), url.removesuffix("ui")
        page.on("console", lambda message: note(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: note(str(error)))
        page.on("request", lambda request: None if request.url.startswith(home) else problems.append(request.url))
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not problems


def converse(router, worker, session, turns=TURNS, key="none"):
    """The system prompt has a clock, which stops at the third turn."""
    for index, worker.usage in enumerate(turns):
        system = f"Be brief.\nThe user's time: 10:0{min(index, 2)}:00\nBe kind."
        texts = [f"{session} {number} " * 50 for number in range(2 * index + 1)]
        headers = {"session-id": session, "x-api-key": key}
        router.post(CHAT, texts, system, headers=headers).raise_for_status()


def plotted(page, plot, field="y"):
    return page.evaluate(f"Object.fromEntries(document.getElementById('{plot}').data.map(t => [t.name, t.{field}]))")


def choose(page, name):
    page.locator("#sessions button", has_text=name).click()
    expect(page.locator("#session-name")).to_have_text(name)


def alter(page, path, change):
    """Stands in for what only a fleet with stores would report."""

    def answer(route):
        change(body := route.fetch().json())
        route.fulfill(json=body)

    page.route(re.compile(re.escape(path) + r"\?"), answer)


def test_the_page_follows_the_router_from_idle_to_gone(router, worker, visit):
    page = visit(f"{router.url}/ui", tolerated="net::ERR_")
    expect(page.locator("#hit-rate")).to_contain_text("Idle")
    expect(page.locator("#sessions")).to_contain_text("No sessions")
    expect(page.locator("#history")).to_contain_text("No requests")

    def rates():
        points = router.http.get("/stats/history").json()["points"]
        return [point["hit_rate"] for point in points if point["prompt_tokens"]]

    converse(router, worker, "first")
    expect(page.locator("#hit-rate")).to_contain_text("39.8%Alert")
    expect(page.locator("#sessions")).to_contain_text("4 turns")
    expect(page.locator("#cost")).to_contain_text("$0.0300 without caching")
    expect(page.locator("#workers")).to_contain_text("10K tokens")
    expect(page.locator("#nodes-card")).to_be_hidden()
    turns = plotted(page, "turns")
    assert (turns["Cached"], turns["Full price"]) == ([0, 992, 0, 2992], [1000, 1008, 3000, 1008])
    assert plotted(page, "turns", "x")["Miss"] == [3]
    expect(page.locator("#turns")).to_contain_text("System changed")
    (miss,) = router.stats()["summary"]["misses"]
    expect(page.locator("#misses")).to_contain_text(miss["fix"])
    assert shlex.split(page.locator(".flag").inner_text()) == miss["flags"]

    page.evaluate("getSelection().selectAllChildren(document.querySelector('#misses .note'))")
    converse(router, worker, "second", TURNS[:2])
    expect(page.locator("#sessions button")).to_have_count(2)
    expect(page.locator("#sessions [aria-pressed=true]")).to_contain_text("first")
    assert page.evaluate("getSelection().toString()") == miss["fix"]
    drawn = "() => document.getElementById('history').data[0].y.filter(y => y !== null)"
    wait_for(lambda: page.evaluate(drawn) == rates(), 20)
    with page.expect_request(re.compile(r"/stats/history\?window=5m")):
        page.get_by_text("5m", exact=True).click()

    router.stop()
    expect(page.locator("#problem")).to_contain_text("cannot be reached")
    expect(page.locator("#sessions button")).to_have_count(2)


def test_names_stay_text_on_the_page_and_in_an_export_that_opens_offline(start_router, worker, visit, tmp_path):
    router = start_router([worker], api_keys=["red:red-key"])
    converse(router, worker, MARKUP, key="red-key")
    converse(router, worker, "other", TURNS[:2], key="red-key")
    page = visit(f"{router.url}/ui", tolerated="401")
    label = '<a href="/health">worker</a>'

    def rename_workers(route):
        route.fulfill(body=route.fetch().text().replace(f"127.0.0.1:{worker.port}", json.dumps(label)[1:-1]))

    page.route(re.compile("/stats"), rename_workers)
    page.fill("#key", "red-key")
    page.keyboard.press("Enter")
    expect(page.locator("#session-name")).to_have_text("other")
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(file := tmp_path / "export.html")
    assert "red-key" not in file.read_text()

    for shown in (page, visit(file.as_uri(), offline=True)):
        choose(shown, MARKUP)
        assert plotted(shown, "turns")["Cached"] == [0, 992, 0, 2992]
        expect(shown.locator("#workers")).to_contain_text(label)
        shown.locator("#turns .bars .point").nth(1).hover(force=True)
        expect(shown.locator("#turns .hoverlayer")).to_contain_text(label)
        assert shown.evaluate("[window.ran, document.querySelector('main img, main a')]") == [None, None]
        shown.close()


def test_a_key_is_asked_for_and_shows_only_what_it_may_see(start_router, worker, visit):
    router = start_router([worker], api_keys=["red:red-key", "blue:blue-key"])
    converse(router, worker, "of red", key="red-key")
    converse(router, worker, "of blue", key="blue-key")
    page = visit(f"{router.url}/ui", tolerated="401")

    def enter(key):
        page.fill("#key", key)
        page.keyboard.press("Enter")

    enter("wrong")
    expect(page.locator("#wrong-key")).to_be_visible()
    enter("red-key")
    expect(page.locator("#sessions button")).to_contain_text(["of red"])
    expect(page.locator("#sessions button")).to_have_count(1)
    expect(page.locator("#fleet")).to_be_hidden()
    assert page.evaluate("[Object.values(sessionStorage), localStorage.length]") == [["red-key"], 0]

    page.click("#forget-key")
    enter(SECRET)
    expect(page.locator("#sessions button")).to_have_count(2)
    expect(page.locator("#workers")).to_be_visible()


def test_tiers_show_on_a_narrow_screen_and_a_hidden_tab_asks_for_nothing(router, worker, visit):
    converse(router, worker, "long name " * 10 + "end")
    page = visit(f"{router.url}/ui", viewport={"width": 360, "height": 700}, color_scheme="dark")
    tiers = {"gpu": 0.5, "dram": 0.2, "disk": 0.1, "peer": 0.05}
    dram = {"used_bytes": 1 << 30, "capacity_bytes": 4 << 30}
    node = {"address": "node-a", "dram": dram, "disk": None, "leases": {"live": 2}, "problems": []}
    alter(page, "/stats/history", lambda history: history["points"][-1].update(hit_rate_by_tier=tiers))
    alter(page, "/stats", lambda overview: overview.update(nodes=[node]))
    expect(page.locator("#history-title")).to_have_text("Hit rate by tier")
    expect(page.locator("#nodes")).to_contain_text("1 GiB of 4 GiB")
    shares = plotted(page, "history")
    assert [shares[name][-1] for name in ("GPU", "DRAM", "Disk", "Peer")] == list(tiers.values())
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    fetches_when = """hidden => {
        let count = 0;
        window.fetch = () => new Promise(() => count++);
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
        return count;
    }"""
    assert page.evaluate(fetches_when, True) == 0
    assert page.evaluate(fetches_when, False) > 0
    page.unroute_all(behavior="ignoreErrors")


def test_the_files_need_no_key_and_are_sent_once(start_router, worker):
    router = start_router([worker], api_keys=["red:red-key"])
    page = router.http.get("/ui/", follow_redirects=True)
    assert "script-src 'self';" in page.headers["content-security-policy"]
    for path in re.findall(r'(?:src|href)="(ui/[^"]+)"', page.text):
        tag = router.http.get(path).raise_for_status().headers["etag"]
        again = router.http.get(path, headers={"if-none-match": tag})
        assert (again.status_code, again.content) == (304, b"")
    assert router.http.get("/ui/%2e%2e/page.py").status_code == 404
