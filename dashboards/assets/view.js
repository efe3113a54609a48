// Turns a changed control, or a click on a point, into a new URL.
window.dash_clientside = Object.assign({}, window.dash_clientside, {
  view: {
    choose() {
      const here = new URL(window.location.href);
      // A control that has just been drawn also calls this, with the value that it was given.
      const changed = dash_clientside.callback_context.inputs_list[0].filter(
        ({id, value}) => String(value ?? "").trim() !== id.was,
      );
      for (const {id, value} of changed) {
        here.searchParams.set(id.param, String(value ?? "").trim());
        if (id.param === "id") {
          here.search = new URLSearchParams({id: value});
        }
      }
      return changed.length ? here.pathname + here.search : dash_clientside.no_update;
    },
    turn() {
      const clicked = dash_clientside.callback_context.inputs_list[0].find(({value}) => value);
      return clicked ? clicked.id.turn_to : dash_clientside.no_update;
    },
    open() {
      const {triggered, triggered_id: id} = dash_clientside.callback_context;
      const end = triggered.length === 1 ? triggered[0].value?.points[0].customdata : undefined;
      return end !== undefined && id.leads_to ? id.leads_to + end : dash_clientside.no_update;
    },
  },
});
