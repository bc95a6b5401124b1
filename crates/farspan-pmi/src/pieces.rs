//! How Farspan's client keeps bytes of any length in a PMI-1 store: in hexadecimal pieces, each under
//! a key of its own. Farspan's server can give many of them in one reply.

/// The request for the pieces of a `round`, from a `rank`'s `piece` on. The reply has them joined.
pub const GET_MANY: &str = "farspan_get_many";

/// A piece starts with one of these, so it is never empty and tells whether another follows.
pub const MORE: char = '+';
pub const LAST: char = '.';

/// Which piece of which rank's value.
#[derive(Debug, Clone, Copy, Default)]
pub struct Place {
    pub rank: usize,
    pub piece: usize,
}

impl Place {
    pub fn key(self, round: u32) -> String {
        format!("farspan-{round}-{}-{}", self.rank, self.piece)
    }

    /// The place of the piece that follows `text`, which is at this one.
    pub fn after(self, text: &str) -> Self {
        match text.starts_with(LAST) {
            true => Self { rank: self.rank.wrapping_add(1), piece: 0 },
            false => Self { piece: self.piece.wrapping_add(1), ..self },
        }
    }
}

/// Takes joined pieces apart.
pub fn split(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let mark = text.chars().next()?.len_utf8();
        let end = text[mark..].find([MORE, LAST]).map_or(text.len(), |digits| mark + digits);
        let piece;
        (piece, text) = text.split_at(end);
        Some(piece)
    })
}
