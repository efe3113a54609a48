// Turns a changed control, or a click on a point, into a new URL.
window.dash_clientside = Object.assign({}, window.dash_clientside, {
  view: {
    changeParams() {
      const url = new URL(window.location.href);
      // A control that has just been drawn also calls this, with the value that it was given.
      const changed = dash_clientside.callback_context.inputs_list[0].filter(
        ({id, value}) => String(value ?? "").trim() !== id.was,
      );
      for (const {id, value} of changed) {
        url.searchParams.set(id.param, String(value ?? "").trim());
        // The other parameters are about the run or study that was shown before.
        if (id.param === "id") {
          url.search = new URLSearchParams({id: value});
        }
      }
      return changed.length ? url.pathname + url.search : dash_clientside.no_update;
    },
    turnPage() {
      const clicked = dash_clientside.callback_context.inputs_list[0].find(({value}) => value);
      return clicked ? clicked.id.turn_to : dash_clientside.no_update;
    },
    openPoint() {
      const {triggered, triggered_id: id} = dash_clientside.callback_context;
      const suffix = triggered.length === 1 ? triggered[0].value?.points[0].customdata : undefined;
      return suffix !== undefined && id.leads_to ? id.leads_to + suffix : dash_clientside.no_update;
    },
  },
});
