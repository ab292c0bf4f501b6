"""The page in headless Chromium. Screenshots go to `page` in the build folder."""

import re
import shutil

import pytest

from serving.stage import CHAT, PAUSE, user

browsers = pytest.importorskip("playwright.sync_api", reason="needs playwright: use tests/run --clients")
expect = browsers.expect
expect.set_options(timeout=60_000)
HOSTILE = '<img src=x onerror="window.ran = 1"><script>window.ran = 1</script>\n  **two**  spaces &amp;'


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium: use tests/run --clients")
    with browsers.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    opened, faults = browser.new_page(viewport={"width": 1200, "height": 760}), []
    opened.on("pageerror", lambda error: faults.append(error.message))
    opened.on(
        "console", lambda message: "Content Security Policy" in message.text and faults.append(message.text)
    )
    yield opened
    opened.close()
    assert faults == []


def say(page, words):
    page.get_by_label("Message", exact=True).fill(words)
    page.keyboard.press("Enter")


def test_a_chat_and_its_charts(stages, page, build_dir):
    stage = stages("qwen3", "--name", "<b>tiny</b>")
    answer = "Sunlight is scattered by the air, and blue light the most. " * 4
    stage.play(f"<think>\nShort waves scatter more.\n</think>\n\n{answer}", ("markup", HOSTILE))
    page.goto(stage.url)
    expect(page.get_by_role("status").first).to_have_text("ready")
    expect(page.locator("#model")).to_contain_text("<b>tiny</b> · F32 · context 8,192")
    expect(page.locator("#workers tr")).to_have_text(
        [re.compile(r"cpu.*portable.*prefill, draft, verify.*ready")]
    )

    say(page, "Why is the sky blue?")
    expect(page.locator(".note")).to_contain_text("0 of 39 prompt tokens cached")
    assert page.locator(".reasoning").text_content() == "Short waves scatter more."
    assert page.locator(".assistant .text").text_content() == answer
    say(page, "Now some <i>markup</i>.")
    expect(page.locator(".note").last).to_contain_text("prompt tokens cached")
    assert page.locator(".turn .text, .turn.text").all_text_contents()[2:] == [
        "Now some <i>markup</i>.",
        HOSTILE,
    ]
    assert page.locator("#turns img, #turns script, #turns i, #model b").count() == 0
    assert page.evaluate("window.ran") is None

    for count in 1, 3, 8, 4, 2:
        stage.call(CHAT, {"messages": [user(f"{count} " * 200)], "n": count, "draft_width": 4})
        page.wait_for_timeout(700)
    above_zero = re.compile(r"[ML][\d.]+ [1-6]?\d[. ]")  # Zero is drawn at 70, and more above that.
    for chart, series in ("decode", 0), ("prefill", 0), ("cache", 1), ("drafts", 0):
        expect(page.locator(f"#{chart} path.series-{series}")).to_have_attribute("d", above_zero)
    page.screenshot(path=build_dir / "page/light.png")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 400, "height": 760})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    page.screenshot(path=build_dir / "page/narrow.png", full_page=True)


def test_stopping_an_error_and_a_new_chat(stages, page):
    stage = stages("qwen3")
    page.goto(stage.url)
    say(page, "a" * 9000)
    expect(page.locator(".note.error")).to_contain_text("maximum context length is 8192")
    expect(page.get_by_label("Message", exact=True)).to_have_value("a" * 9000)
    with stage.paused(f"Wait{PAUSE} for it."):
        say(page, "Hello.")
        expect(page.locator(".assistant .text").last).to_have_text("Wait")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".note").last).to_have_text("Stopped.")
        stage.wait_for(lambda now: now["running"] == 0)
    assert " 499 " in stage.log()
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)


def test_the_page_asks_for_the_key_and_notices_a_stop(serve, stages, page):
    daemon = serve(
        stages("qwen3").scripts.parent / "model", "--worker", "cpu", "--port", 0, "--api-key", "secret"
    )
    page.goto(f"http://127.0.0.1:{daemon.get('/lockstep/status', {'x-api-key': 'secret'}).json()['port']}")
    expect(page.locator("#state")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.get_by_label("API key")).to_be_hidden()
    daemon.stop()
    expect(page.locator("#state")).to_have_text("the daemon does not answer")


def test_a_page_of_another_origin_cannot_drive_the_daemon(stages, page):
    stage, other = stages("qwen3"), stages("qwen3", "--name", "<b>tiny</b>")
    page.goto(f"{other.url}/health")
    page.evaluate(
        "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'})", f"{stage.url}/lockstep/stop"
    )
    assert "POST /lockstep/stop 403" in stage.log()
    assert stage.get("/health").status == 200
