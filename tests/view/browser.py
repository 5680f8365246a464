"""Opens pages in Chromium, on a host with no way out."""

import html
import json
import re
import shutil

from tests.support import require

_LOOK = """
<body><script>
const look = ({contentDocument: page}) => ({
  text: page.body.innerText,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  height: page.body.scrollHeight,
  active: page.querySelectorAll("script, img, iframe, link, a, [src], [href], [onerror]").length,
  plots: [...page.querySelectorAll(".plot.metric")].map(plot => ({
    name: plot.querySelector(".name").textContent, width: plot.querySelector(".line").getBBox().width
  })),
  trends: [...page.querySelectorAll(".trend .line")].map(line => line.getBBox().width),
  splits: [...page.querySelectorAll(".split")].map(bar => [...bar.children].map(i => i.offsetWidth / bar.offsetWidth)),
  best: [...page.querySelectorAll("tr.best")].map(row => row.cells[0].innerText),
  incidents: [...page.querySelectorAll(".incident")].map(row => [...row.cells].map(cell => cell.innerText.trim())),
  broken: [...page.querySelectorAll("td.broken, path.broken")].map(cell => cell.textContent),
});
onload = () => { document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(look)) };
</script>
"""


def look_at(lab, pages, widths=(1280,)):
    """What the browser made of each page, at each width."""
    browser = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    require(browser, "needs Chromium")
    host = lab.host("browser", member=False)
    frames = [f'<iframe width="{width}" src="{page.as_uri()}"></iframe>' for page in pages for width in widths]
    (host.folder / "look.html").write_text(_LOOK + "".join(frames))
    options = "--headless --no-sandbox --disable-gpu --allow-file-access-from-files --dump-dom"
    output = host.sh(f"{browser} {options} file://$PWD/look.html")
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", output, re.DOTALL)[1]))
