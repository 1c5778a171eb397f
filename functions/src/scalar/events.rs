//! Reads a funnel off a user's events.

use arrow::array::AsArray;
use arrow::datatypes::DataType::Int32;
use arrow::datatypes::{Int32Type, Int64Type};

use super::collection::Rows;

// (array of (time, step from 1), window): the last step that a chain reaches within the window after its first.
function!(funnel_depth, |_| Int32, |args| {
    let (rows, windows) = (Rows::of(args, 0), args.integers(1)?);
    let [times, steps] = [0, 1].map(|index| rows.items.as_struct().column(index).as_primitive::<Int64Type>());
    // `starts` has, for each step that was reached, when the latest chain to reach it began.
    let (mut events, mut starts) = (Vec::new(), Vec::<i64>::new());
    args.map::<Int32Type>(|row| {
        events.clear();
        events.extend(rows.range(row).map(|event| (times.value(event), steps.value(event) as usize)));
        events.sort_unstable();
        starts.clear();
        for &(time, step) in &events {
            let start = if step == 1 { Some(time) } else { starts.get(step - 2).copied() };
            if let Some(start) = start.filter(|start| time.saturating_sub(*start) <= windows.at(row)) {
                starts.resize(starts.len().max(step), start);
                starts[step - 1] = start;
            }
        }
        Ok(Some(starts.len() as i32))
    })
});
