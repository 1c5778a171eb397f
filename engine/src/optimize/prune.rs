//! Drops the columns and the parts that nothing uses.

use super::expression::{ids_of, scalars_of};
use super::tree::{Ids, Join, Kind, Node, Op, Query};

/// Returns the columns that are used of each part.
pub fn prune(query: &mut Query) -> Vec<Ids> {
    let mut used = vec![Ids::new(); query.parts.len()];
    used[0].extend(&query.result);
    for part in query.parts_in_order().into_iter().rev() {
        prune_node(&mut query.parts[part], used[part].clone(), &mut used);
    }
    let kept = Ids::from_iter(query.parts_in_order());
    for part in (0..query.parts.len()).filter(|part| !kept.contains(part)) {
        query.parts[part].take();
    }
    used
}

/// `needed` may also hold columns from elsewhere.
fn prune_node(node: &mut Node, mut needed: Ids, used: &mut [Ids]) {
    match &mut node.op {
        Op::Scan(table) => {
            let count = table.outputs.len();
            table.outputs.retain(|id| needed.contains(id));
            table.planned.take_if(|_| table.outputs.len() < count);
        }
        Op::Values { columns, rows } if rows.is_empty() => columns.retain(|id| needed.contains(id)),
        Op::Read { part, columns } => {
            columns.retain(|(id, _)| needed.contains(id));
            used[*part].extend(columns.iter().map(|pair| pair.1));
        }
        Op::Compute(values) | Op::Window(values) => {
            values.retain(|(id, _)| needed.contains(id));
            if values.is_empty() {
                *node = node.inputs.remove(0);
                return prune_node(node, needed, used);
            }
        }
        Op::Join(Join { kind: Kind::Mark(mark), .. }) if !needed.contains(mark) => {
            *node = node.inputs.remove(0);
            return prune_node(node, needed, used);
        }
        Op::Aggregate(aggregate) => {
            if aggregate.sets.is_none() || aggregate.calls.iter().any(|(id, _)| needed.contains(id)) {
                aggregate.calls.retain(|(id, _)| needed.contains(id));
            }
            if aggregate.keys.is_empty() && aggregate.calls.is_empty() {
                *node = Node::one_row();
            }
            needed.clear();
        }
        Op::Union { columns, sources } => {
            for ids in sources.iter_mut() {
                *ids = ids.iter().zip(&*columns).filter(|(_, id)| needed.contains(id)).map(|pair| *pair.0).collect();
            }
            columns.retain(|id| needed.contains(id));
            for (input, ids) in node.inputs.iter_mut().zip(sources) {
                prune_node(input, ids.iter().copied().collect(), used);
            }
            return;
        }
        _ => {}
    }
    for expression in node.op.expressions() {
        needed.extend(ids_of(expression));
        scalars_of(expression).into_iter().for_each(|(part, id)| _ = used[part].insert(id));
    }
    if let [others @ .., last] = &mut node.inputs[..] {
        others.iter_mut().for_each(|input| prune_node(input, needed.clone(), used));
        prune_node(last, needed, used);
    }
}
