//! Where the value after a name ends, and what it looks like.

use super::{CUT, Span, names, pattern};

/// What stands for a value that is missing or hidden, or for its type. In any case.
const PLACEHOLDERS: [&str; 12] = [
    "none", "null", "nil", "true", "false", "yes", "no", "unset", "str", "string", "bytes", "bool",
];
/// What follows a flag in a sentence about it.
const AFTER_FLAGS: &str = "and are argument but can cannot flag for if in is must needs not on \
    option or requires should to was when with";

pub struct PairValue<'a> {
    pub text: &'a str,
    /// Where it begins in what was read.
    pub start: usize,
    pub is_quoted: bool,
}

impl<'a> PairValue<'a> {
    /// The value that `rest` begins with: a string, a list of strings, or a bare word.
    pub fn of(rest: &'a str) -> Option<Self> {
        let opening = pattern!(r#"^(?:(?:Some|Secret\w*)\()?[bfru]?(\\*['"])|^([\[(])b?\\*['"]"#);
        let Some(found) = opening.captures(rest.as_bytes()) else { return Some(Self::bare(rest)) };
        let mark = found.get(1).or(found.get(2))?;
        let closing = match &rest[mark.range()] {
            "[" => "]",
            "(" => ")",
            quote => quote,
        };
        let inside = &rest[mark.end()..];
        // In `input("Password: ")`, the quote ends a string and begins none.
        let is_closing = pattern!(r"^(?:\)+(?:$|[\s.,:])|, | [+%] )").is_match(inside.as_bytes());
        (!is_closing).then(|| Self { start: mark.end(), ..Self::until(inside, closing) })
    }

    /// The same, but a bare value goes on to the end of its line, as in YAML.
    pub fn of_line(rest: &'a str) -> Option<Self> {
        let word = Self::of(rest)?;
        let goes_on = !word.is_quoted && rest[word.span().end..].starts_with(' ');
        let line = || Self { text: rest.lines().next().unwrap_or_default().trim_end(), ..word };
        Some(if goes_on && !is_placeholder(word.text) { line() } else { word })
    }

    /// A string up to `closing`. One that was cut short has none.
    pub fn until(rest: &'a str, closing: &str) -> Self {
        let (bytes, mut end) = (rest.as_bytes(), 0);
        while end < bytes.len()
            && !bytes[end..].starts_with(closing.as_bytes())
            && !matches!(bytes[end], b'\n' | b'\r')
        {
            end += if bytes[end] == b'\\' { 2 } else { 1 };
        }
        let text = &rest[..rest.ceil_char_boundary(end)];
        Self { text: text.strip_suffix(CUT).unwrap_or(text), start: 0, is_quoted: true }
    }

    /// A password can hold any punctuation, so that ends it only before the next name or a space.
    fn bare(rest: &'a str) -> Self {
        let end = pattern!(
            r#"\s|\\+['"]|\\[nr]|['"](?:\W|$)|[,{]['"]|(?:[&,]|&amp;)[A-Za-z_][\w.-]{0,40}=|;[A-Za-z][\w ]{0,40}="#
        );
        let text = &rest[..end.find(rest.as_bytes()).map_or(rest.len(), |end| end.start())];
        let text = text.trim_end_matches(['.', ',', ';', ':', ')', ']', '}']);
        Self { text, start: 0, is_quoted: false }
    }

    pub fn span(&self) -> Span {
        self.start..self.start + self.text.len()
    }

    /// Whether it is a program's way to get the secret, as in `token=args.token`.
    pub fn is_code(&self, name: &str) -> bool {
        let code = pattern!(
            r"^(?:(?:self|args|cfg|config|os|settings)\.[a-zA-Z_]|(?:[a-z_]+\.)*[a-z_]+[(\[]|Optional\[|(?:[A-Z][a-z]+){2,}\(|<\w+\.)"
        );
        let field = self.text.rsplit_once('.').filter(|(owner, _)| is_word(owner));
        !self.is_quoted
            && (self.text == name
                || code.is_match(self.text.as_bytes())
                || field.is_some_and(|(_, it)| !is_generated(it) && names::certainty(it).is_some()))
    }
}

/// YAML's `|` or `>`, and the lines below it that are indented as far as the first.
pub fn block(rest: &str) -> Option<Span> {
    let indent = pattern!(r"^[|>][+-]?\r?\n( +)").captures(rest.as_bytes())?.get(1)?.range();
    let lines = rest[indent.start..].split_inclusive('\n');
    let length: usize =
        lines.take_while(|line| line.starts_with(&rest[indent.clone()])).map(str::len).sum();
    Some(indent.end..rest[..indent.start + length].trim_end().len().max(indent.end))
}

/// Whether it only stands for a secret: `None`, `***`, `$TOKEN`, `{token}` or a file's path.
pub fn is_placeholder(text: &str) -> bool {
    let reference = pattern!(
        r"^(?:[*{]*|\$\{?[A-Z_]+\}?|\$\{[a-z_.]+[:}].*|\$\(.*|(?:Bearer |token )?\{[a-z_.]+\}?|<[A-Za-z_ -]+>|%[sr]|[(\[]+redacted|[~.]{0,2}/[a-z0-9_./-]*|[~.]{0,2}/[\w./-]*\.[a-z]{2,4})$"
    );
    PLACEHOLDERS.iter().any(|it| text.eq_ignore_ascii_case(it))
        || reference.is_match(text.as_bytes())
}

/// Whether it is no value of `flag`, but the next flag, a word of a sentence or a usage line's.
pub fn is_usage(flag: &str, text: &str) -> bool {
    pattern!(r"^--?[a-z][a-z_-]*(?:=|$)|^-[A-Za-z]$|^\|").is_match(text.as_bytes())
        || AFTER_FLAGS.split(' ').any(|word| word == text)
        || text == flag.trim_start_matches('-').replace('-', "_").to_ascii_uppercase()
}

/// A token's number, a measure, or a piece of text such as `</s>` and `[PAD]`.
pub fn is_of_tokenizer(text: &str) -> bool {
    !is_generated(text)
        && pattern!(r"^(?:-?[\d.]+[a-z%]{0,2}$|[<\[]|[^A-Za-z0-9]*$|\\[nt]$)")
            .is_match(text.as_bytes())
}

/// Whether it could be a word of a sentence.
pub fn is_word(text: &str) -> bool {
    pattern!(r"^[A-Za-z][a-z']{0,18}$").is_match(text.as_bytes())
}

/// Whether it looks made by a machine, and not like a tensor's name or a file's.
pub fn is_generated(text: &str) -> bool {
    let is_mixed = |run: &str| {
        run.len() >= 16
            && run.contains(|c: char| c.is_ascii_digit())
            && run.contains(|c: char| c.is_ascii_alphabetic())
    };
    let changes = text.as_bytes().windows(2).filter(|pair| {
        pair.iter().all(u8::is_ascii_alphanumeric)
            && (pair[0].is_ascii_digit() != pair[1].is_ascii_digit()
                || pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase())
    });
    let is_file = text.contains('/') && text.contains('.');
    let is_jumbled = text.len() >= 16 && changes.count() * 5 >= text.len();
    !is_file && (is_jumbled || text.split(|c: char| !c.is_ascii_alphanumeric()).any(is_mixed))
}
