name: order
initial: new
states:
  new:
  open:
    timeout: 10m
    states:
      paying: {execute: charge, timeout: 2.5s, idempotent: true}
      packing:
  shipped: {final: true}
transitions:
  - {from: new, event: add, update: add_item}
  - {from: new, event: pay, to: open, guard: has_items}
  - {from: paying, event: charged, to: packing}
  - {from: open, event: [timeout, failed], to: new}
  - {from: packing, event: packed, to: shipped}
