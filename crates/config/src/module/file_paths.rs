//! Finds what decides which files Terraform's functions read, such as `var.path` in `file(var.path)`.

use std::collections::BTreeSet;

use super::hcl::Body;

/// Returns the references that the paths in a block depend on, as `Body::references` writes them.
pub fn references_in_paths(block: &Body) -> BTreeSet<String> {
    let text = block.text();
    let mut references = BTreeSet::new();
    for path in path_arguments(&text) {
        references.extend(Body::Text(path.to_owned()).references());
        // Loops are not traced, so a path that uses a loop's variable may depend on anything in its block.
        if uses_loop_variable(path, &text) {
            references.extend(block.references());
        }
    }
    references
}

fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_-".contains(character)
}

fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character| !is_name_character(character)).filter(|name| !name.is_empty())
}

/// Returns the text of each argument that names a file for `templatefile`, `file`, `filebase64` or a sibling.
fn path_arguments(text: &str) -> Vec<&str> {
    let mut paths = Vec::new();
    for (at, _) in text.match_indices('(') {
        let function = text[..at].trim_end().rsplit(|character| !is_name_character(character)).next().unwrap_or("");
        let arguments = &text[at + 1..];
        if function == "templatefile" {
            // Its second argument holds the template's variables, which are plain values.
            paths.push(expression_before(arguments, &[',', ')']));
        } else if function.starts_with("file") {
            paths.push(expression_before(arguments, &[')']));
        }
    }
    paths
}

/// Returns the text up to the first of `ends` that is outside all brackets and strings.
fn expression_before<'a>(text: &'a str, ends: &[char]) -> &'a str {
    let mut open = Vec::new();
    let mut previous = ' ';
    for (at, character) in text.char_indices() {
        let is_in_string = open.last() == Some(&'"');
        match character {
            '"' if is_in_string => {
                open.pop();
            }
            '{' if is_in_string && previous == '$' => open.push(character),
            _ if is_in_string => {}
            _ if open.is_empty() && ends.contains(&character) => return &text[..at],
            '"' | '(' | '[' | '{' => open.push(character),
            ')' | ']' | '}' => {
                open.pop();
            }
            _ => {}
        }
        previous = character;
    }
    text
}

/// Whether `path` uses `each`, the iterator of a `dynamic` block, or a variable of a `for` expression in `block`.
fn uses_loop_variable(path: &str, block: &str) -> bool {
    if path.contains(".value") || path.contains(".key") {
        return true;
    }
    let block_names: Vec<&str> = names(block).collect();
    let loop_variables = block_names.windows(4).flat_map(|window| match window {
        ["for", _, "in", _] => &window[1..2],
        ["for", _, _, "in"] => &window[1..3],
        _ => &[],
    });
    let loop_variables: BTreeSet<&str> = loop_variables.copied().collect();
    names(path).any(|name| loop_variables.contains(name))
}
