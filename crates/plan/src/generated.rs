//! Keeps what a chart generated the first time, such as a password, in place of what it generates now.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::future::try_join_all;
use serde_json::Value;

use super::{ClusterCache, DroppedSecret, passwords};
use towpath_core::object::{Object, decoded_text};
use towpath_core::problem::Result;
use towpath_render::{Declared, Rendered};

/// A shorter value might turn up in another by chance.
const MIN_SHARED_VALUE_LENGTH: usize = 6;

/// Where the generated value at `pointer` is in the object as it is sent, and what is live there.
fn live_value<'a>(declared: &Value, pointer: &str, live: &'a Value) -> (String, &'a Value) {
    let sent =
        if live.group_kind().is_secret() { pointer.replacen("/stringData/", "/data/", 1) } else { pointer.to_owned() };
    // A list may have been reordered since, and a position in it then means another item.
    let parent = sent.rsplit_once('/').map_or("", |(parent, _)| parent);
    let name = &declared.at(parent)["name"];
    let list = parent.rsplit_once('/').map_or(&[][..], |(list, _)| live.items(list));
    let value = match list.iter().find(|item| !name.is_null() && item["name"] == *name) {
        Some(item) => item.at(&sent[parent.len()..]),
        None if list.is_empty() || name.is_null() => live.at(&sent),
        None => &Value::Null,
    };
    (sent, value)
}

/// Gives `object` the live values of what the chart generated in it. With `is_new_change`, it leaves the values that
/// are meant to be renewed at each change of the service.
pub fn keep_generated(object: &mut Value, declared: &Declared, live: &Value, is_new_change: bool) {
    for pointer in &declared.generated {
        if is_new_change && declared.is_renewed_at_each_change(pointer) {
            continue;
        }
        let (sent, kept) = live_value(&declared.value, pointer, live);
        if !kept.is_null() {
            object.set(&sent, kept.clone());
        }
    }
}

/// One password may be in several objects. Those still to be made get the one that those made earlier have.
/// A new Secret for old volume claims gets the password of the Secret among `dropped` that was made for those claims.
pub async fn share_generated(live: &ClusterCache, rendered: &mut Rendered, dropped: &[DroppedSecret]) -> Result<()> {
    let generating: Vec<&Declared> = rendered.all().filter(|declared| !declared.generated.is_empty()).collect();
    let lookups = generating.iter().map(|declared| live.counterpart(&declared.value));
    let mut found = try_join_all(lookups.collect::<Vec<_>>()).await?;
    for (declared, found) in generating.iter().zip(&mut found) {
        if found.is_none() && declared.value.group_kind().is_secret() {
            *found = passwords::predecessor(live, declared, rendered, dropped).await?;
        }
    }

    let mut replacements: Vec<(String, String)> = Vec::new();
    for (declared, live) in
        generating.iter().zip(&found).filter_map(|(declared, live)| Some((declared, live.as_ref()?)))
    {
        for pointer in declared.generated.iter().filter(|pointer| !declared.is_renewed_at_each_change(pointer)) {
            let (sent, kept) = live_value(&declared.value, pointer, live);
            let (Some(fresh), Some(kept)) = (declared.value.at(pointer).as_str(), kept.as_str()) else { continue };
            if sent != *pointer {
                replacements.extend(decoded_text(kept).map(|kept| (fresh.to_owned(), kept)));
            } else {
                replacements.extend(
                    decoded_text(fresh)
                        .zip(decoded_text(kept))
                        .into_iter()
                        .chain([(fresh.to_owned(), kept.to_owned())]),
                );
            }
        }
    }
    replacements.retain(|(fresh, _)| fresh.len() >= MIN_SHARED_VALUE_LENGTH);
    replacements.sort_by_key(|(fresh, _)| std::cmp::Reverse(fresh.len()));
    for live in found.iter().flatten() {
        rendered.redactor.learn_object(live);
    }

    let replace =
        |text: &str| replacements.iter().fold(text.to_owned(), |text, (fresh, kept)| text.replace(fresh, kept));
    for declared in rendered.all_mut() {
        for pointer in &declared.generated {
            let Some(text) = declared.value.at(pointer).as_str() else { continue };
            let within_base64 =
                decoded_text(text).map(|plain| (replace(&plain), plain)).filter(|(replaced, plain)| replaced != plain);
            let shared = within_base64.map_or_else(|| replace(text), |(replaced, _)| STANDARD.encode(replaced));
            declared.value.set(pointer, shared.into());
        }
    }
    Ok(())
}
