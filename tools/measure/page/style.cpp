#include "measure/page/sections.hpp"

namespace crossdock::tools {

Html styleSheet() {
  return html(R"css(
:root { color-scheme: light dark; --page: #f4f5f7; --card: #fff; --ink: #1b2230; --quiet: #5f6b7d; --line: #e1e4ea;
  --ground: #f7f8fa; --blue: #2359c4; --orange: #c9500c; --green: #13866f; --bad: #c62f35; --grey: #a3adbd }
@media (prefers-color-scheme: dark) {
  :root { --page: #101319; --card: #191e27; --ink: #e6e9ef; --quiet: #98a3b5; --line: #2b3240; --ground: #151921;
    --blue: #70a1ff; --orange: #ff9d57; --green: #43c4a8; --bad: #ff7b80; --grey: #5c6779 }
}
* { box-sizing: border-box; margin: 0; print-color-adjust: exact }
body { max-width: 1160px; margin: auto; padding: 20px; background: var(--page); color: var(--ink); --verdict: #5f6b7d;
  font: 13px/1.45 Inter, system-ui, sans-serif; overflow-wrap: anywhere }
.pass { --verdict: #177a45 } .fail { --verdict: #c62f35 } .inconclusive { --verdict: #a56400 }
header { display: flex; flex-wrap: wrap; gap: 8px 18px; align-items: center }
header div { flex: 1 1 300px }
#verdict { padding: 14px 20px; border-radius: 8px; background: var(--verdict); color: #fff; font-size: 22px;
  letter-spacing: .04em }
h1 { font-size: 20px; line-height: 1.3 } h2 { font-size: 15px }
p, dt, dd, summary, .quiet, .absent, .stacks { color: var(--quiet) }
.stamp { text-align: right }
section, .tile { padding: 12px 16px; border: 1px solid var(--line); border-radius: 8px; background: var(--card) }
section, .tiles, .tabs label { margin-top: 12px }
section > p { margin-bottom: 8px }
#problems { border-left: 5px solid var(--verdict); font-size: 14px; white-space: pre-wrap }
ul { padding-left: 18px }
.tiles { display: grid; gap: 12px; grid-template-columns: repeat(auto-fit, minmax(170px, 1fr)) }
.tile b { display: block; color: var(--ink); font-size: 21px; font-weight: 650; line-height: 1.3 }
.tile.long b { font: 600 14px/27px ui-monospace, monospace } .tile.bad b { color: var(--bad) }

.tabs { display: flex; flex-wrap: wrap; gap: 0 6px }
.tabs input { position: absolute; opacity: 0 }
.tabs label { padding: 5px 14px; border: 1px solid var(--line); border-radius: 16px; background: var(--card);
  cursor: pointer }
.tabs :checked + label { background: var(--ink); color: var(--card) }
.tabs :focus-visible + label { outline: 2px solid var(--blue) }
.view, .single label { display: none }
:checked + label + .view { display: block; order: 1; width: 100% }
.pair { display: grid; gap: 0 12px; grid-template-columns: 1fr 1fr }

table { border-collapse: collapse }
th, td { padding: 2px 12px 2px 0; text-align: left } th { font-weight: 600 } td:last-child { padding-right: 0 }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.baselines table { width: 100% } .baselines th { width: 12% } .baselines .number { width: 1% }
.track { width: 36% }
.track i { display: block; height: 16px; border-radius: 3px; background: var(--grey) }
.ours i { background: var(--blue) }
.settings { margin: 6px 0 }
pre { overflow-x: auto; font-size: 12px } summary { cursor: pointer }

.phases > div { display: grid; gap: 12px 32px; grid-template-columns: 1fr auto; align-items: start }
.phases table { font-size: 12px; white-space: nowrap } .phases td, .phases th { padding-block: 0 }
.stacks { display: grid; gap: 4px 14px; align-items: center; font-size: 12px; white-space: nowrap }
.stacks .rest { grid-column: 2 / -1 }
.stack { display: flex; height: 18px; overflow: hidden; border-radius: 3px }
.key { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px }
i.prepare { background: #8f63d2 } i.headers { background: #e39b1b }
i.staging { background: #1fa58a } i.rows { background: #3a72dd } i.done { background: #e0672a }
i.flush { background: #7d889a }
i.waiting { background-image: repeating-linear-gradient(135deg, var(--card) 0 2px, transparent 2px 4px) }
.loads > div { display: grid; grid-template-columns: 76fr 32fr }

svg { display: block; width: 100% }
svg.blue { fill: var(--blue) } svg.orange { fill: var(--orange) } svg.green { fill: var(--green) }
text { fill: var(--quiet); font-size: 11.5px }
.value { fill: var(--ink); font-size: 10.5px; text-anchor: middle; pointer-events: none } .deep { fill: var(--card) }
.ground { fill: var(--ground) } .sum { fill: var(--grey) }
.border { stroke: var(--ink); stroke-width: 1.5 } .mean { stroke: var(--ink); stroke-dasharray: 4 3 }
rect:has(title):hover { stroke: var(--ink) }
@media (max-width: 820px) { .pair, .phases > div, .loads > div { grid-template-columns: minmax(0, 1fr) } }
)css");
}

}  // namespace crossdock::tools
