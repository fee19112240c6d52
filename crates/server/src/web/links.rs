//! Builds the URLs of a project's pages.

use minijinja::{State, Value};
use url::form_urlencoded;

pub fn path(project: &str, segments: &[&str]) -> String {
    let encode =
        |segment: &&str| form_urlencoded::byte_serialize(segment.as_bytes()).collect::<String>().replace('+', "%20");
    ["", "p", project].iter().chain(segments).map(encode).collect::<Vec<_>>().join("/")
}

/// `link(["services", name], {"tab": "plan"})` is a page of the project. Blank fields are left out.
pub fn link(state: &State, segments: Value, query: Option<Value>) -> Result<String, minijinja::Error> {
    let segments: Vec<String> = segments.try_iter()?.map(|segment| segment.to_string()).collect();
    let project = state.lookup("project").unwrap_or_default().to_string();
    let query = query.unwrap_or_default();
    let mut fields = form_urlencoded::Serializer::new(String::new());
    for name in query.try_iter()? {
        let value = query.get_item(&name)?;
        if value.is_true() {
            fields.append_pair(&name.to_string(), &value.to_string());
        }
    }
    let path = path(&project, &segments.iter().map(String::as_str).collect::<Vec<_>>());
    Ok(format!("{path}?{}", fields.finish()).trim_end_matches('?').to_owned())
}
