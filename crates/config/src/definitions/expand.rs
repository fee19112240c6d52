//! Renders a service's definitions and parses the result. A definition is a template first and YAML second, so each
//! place in the YAML is traced back to its line in the template.

use minijinja::value::ValueKind;
use minijinja::{OutputSpan, OutputSpanKind, UndefinedBehavior};

use super::check::Checker;
use super::secret_placeholders::{computes_with_secret, decoy, first_difference, refuse_filtered_secrets};
use super::templates::{DEFINITIONS, Templates, check_output_size};
use super::{Definition, forms};
use crate::SourceFile;
use towpath_core::problem::{Problem, Result, Severity};
use towpath_core::yaml::{Content, Duplicates, File, Node};
use towpath_start::templates::{environment, refusal};
use towpath_start::workflow::{insert, placeholder};

const MAX_DEFINITIONS: usize = 100;

pub fn all(templates: &Templates, warnings: &mut Vec<Problem>) -> Result<Vec<Definition>, Vec<Problem>> {
    let mut definitions = Vec::new();
    let mut problems = Vec::new();
    for source in &templates.own.definitions {
        match of_file(source, templates, warnings) {
            Ok(found) => definitions.extend(found),
            Err(found) => problems.extend(found.into_iter().map(|problem| problem.in_file(&source.path))),
        }
        if definitions.len().max(templates.own.definitions.len()) > MAX_DEFINITIONS {
            let problem = Problem::new(format!("the service has more than the limit of {MAX_DEFINITIONS} definitions"));
            return Err(problem.in_file(&templates.own.origin).hint("split it").into());
        } else if problems.len() >= 20 {
            break;
        }
    }
    if problems.is_empty() { Ok(definitions) } else { Err(problems) }
}

fn of_file(
    source: &SourceFile,
    templates: &Templates,
    warnings: &mut Vec<Problem>,
) -> Result<Vec<Definition>, Vec<Problem>> {
    let file = source.text()?;
    let name = format!("{DEFINITIONS}{}", source.path);
    let inputs = templates.inputs_of(vec![name.clone()])?;
    refuse_filtered_secrets(&file, &inputs.secrets)?;
    let render = |substitute: fn(&str) -> String| {
        let mut values = inputs.values.clone();
        for (key, secret) in &inputs.secrets {
            insert(&mut values, &secret.path, substitute(key).into());
        }
        let mut jinja = environment(inputs.library.clone(), &values, inputs.addresses.clone().unwrap_or_default())?;
        jinja.set_undefined_behavior(UndefinedBehavior::Strict);
        // A map or a list is printed as JSON, which YAML reads back as the same value.
        jinja.set_formatter(|output, state, value| match value.kind() {
            ValueKind::Map | ValueKind::Seq => {
                let json = serde_json::to_string(value).map_err(|error| refusal(error.to_string()))?;
                Ok(output.write_str(&json)?)
            }
            _ => minijinja::escape_formatter(output, state, value),
        });
        jinja.get_template(&name)?.render_with_spans(())
    };
    let (output, spans) = render(placeholder).map_err(|error| templates.problem(&error, &name, true))?;
    check_output_size(&output)?;

    let lines = source_lines(&output, &spans, &name);
    let line_of = |line: u32| lines.get(line.saturating_sub(1) as usize).or(lines.last()).copied().unwrap_or(1);
    if !inputs.secrets.is_empty() {
        let (decoyed, _) = render(decoy).map_err(|error| Problem {
            location: templates.problem(&error, &name, false).location,
            ..computes_with_secret()
        })?;
        if let Some(line) = first_difference(&output, decoyed, &inputs.secrets) {
            return Err(computes_with_secret().at(file.line(line_of(line))).into());
        }
    }
    let located = |problem: Problem| {
        let (line, column) = problem.location.as_ref().map(|place| (place.line, place.column)).unwrap_or_default();
        problem.at(file.place(line_of(line.unwrap_or(1)), column.unwrap_or(1)))
    };
    let output = File::new(&source.path, output.as_bytes())?;
    // Real definitions repeat a key, and the tool that they were written for let the last one win.
    let documents = output.documents(Duplicates::Refuse).or_else(|problem| {
        warnings
            .push(Problem { severity: Severity::Warning, ..located(problem) }.hint("only the last counts; merge them"));
        output.documents(Duplicates::LastWins).map_err(located)
    })?;
    let read = |mut root: Node| {
        renumber(&mut root, &line_of);
        Checker::new(&file, templates, &inputs.secrets).read(&forms::unified(root))
    };
    documents.into_iter().map(read).collect()
}

/// Returns, for each line of the output, the line of the template that wrote its first word.
fn source_lines(output: &str, spans: &[OutputSpan], name: &str) -> Vec<u32> {
    let mut lines: Vec<Option<u32>> = vec![None];
    let mut line = 1;
    for span in spans {
        let is_own = span.name() == name;
        if is_own {
            line = span.line() as u32;
        }
        for piece in output.get(span.output_range()).unwrap_or("").split_inclusive('\n') {
            let ends_line = piece.ends_with('\n');
            let has_word = !piece.trim().is_empty();
            if (has_word || ends_line)
                && let Some(last) = lines.last_mut()
            {
                last.get_or_insert(line);
            }
            if ends_line {
                lines.push(None);
                // A line break in an expression's value is not a line break of the template.
                if is_own && span.kind() != OutputSpanKind::Expression {
                    line += 1;
                }
            }
        }
    }
    lines.into_iter().flatten().collect()
}

fn renumber(node: &mut Node, line_of: &impl Fn(u32) -> u32) {
    node.line = line_of(node.line);
    match &mut node.content {
        Content::List(items) => {
            for item in items {
                renumber(item, line_of);
            }
        }
        Content::Map(entries) => {
            for (key, value) in entries {
                renumber(key, line_of);
                renumber(value, line_of);
            }
        }
        _ => {}
    }
}
