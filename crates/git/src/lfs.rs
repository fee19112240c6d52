//! Recognises the pointer that Git LFS stores in place of a file's content.

/// The specification requires a pointer to be smaller than this.
const MAX_POINTER_BYTES: usize = 1024;
/// The first lines that Git LFS accepts. The last two are from before its first release.
const VERSION_LINES: [&str; 3] = [
    "version https://git-lfs.github.com/spec/v1",
    "version https://hawser.github.com/spec/v1",
    "version http://git-media.io/v/2",
];

pub fn is_pointer(bytes: &[u8]) -> bool {
    if bytes.len() >= MAX_POINTER_BYTES {
        return false;
    }
    let Ok(text) = str::from_utf8(bytes) else { return false };
    let has_version = text.lines().next().is_some_and(|line| VERSION_LINES.contains(&line));
    let has_line = |start: &str| text.lines().any(|line| line.starts_with(start));
    has_version && has_line("oid sha256:") && has_line("size ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const POINTER: &str = "version https://git-lfs.github.com/spec/v1\n\
        oid sha256:4d7a214614ab2935c943f9e0ff69d22eadbb8f32b1258daaa5e2ca24d17e2393\nsize 12345\n";

    #[test]
    fn a_pointer_is_recognised_with_either_line_end() {
        assert!(is_pointer(POINTER.as_bytes()));
        assert!(is_pointer(POINTER.replace('\n', "\r\n").as_bytes()));
    }

    #[test]
    fn a_file_that_only_quotes_a_pointer_is_an_ordinary_file() {
        assert!(!is_pointer(format!("A pointer looks like this:\n{POINTER}").as_bytes()));
        assert!(!is_pointer(format!("{POINTER}{}", "and more text\n".repeat(100)).as_bytes()));
        assert!(!is_pointer(b"version https://git-lfs.github.com/spec/v1\n"));
        assert!(!is_pointer(b""));
    }
}
