//! The tokenizer, chat template and generation settings of a checkpoint.
//!
//! ```
//! use libmir_models::text::{Chat, TextModel};
//!
//! let text = TextModel::open("../../fixtures/text/byte-level")?;
//! let prompt = text.encode_chat(&Chat::new().with_message("user", "Hello"))?;
//!
//! // These tokens would come from a model.
//! let answer = text.tokenizer().encode_without_added_tokens("Hi 🦀")?;
//! let mut detokenizer = text.tokenizer().detokenizer(&[])?;
//! let mut shown = String::new();
//! for token in answer {
//!     shown += &detokenizer.push(token)?;
//! }
//! assert_eq!(shown + &detokenizer.finish()?, "Hi 🦀");
//! # Ok::<(), libmir_models::text::Error>(())
//! ```

mod chat;
mod chat_fields;
mod content;
mod detokenizer;
mod effort;
mod error;
mod fields;
mod files;
mod generation;
mod gguf;
mod grammar;
mod habits;
mod jinja;
mod message;
mod model;
mod pooling;
mod prompt;
mod reply;
mod requests;
mod stand_ins;
mod syntax;
mod template;
mod token_bytes;
mod tokenizer;
mod tools;

pub use chat::Chat;
pub use detokenizer::Detokenizer;
pub use effort::Effort;
pub use error::{Error, Result};
pub use fields::Fields;
pub use files::{OPTIONAL_FILES, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE};
pub use generation::{RequestOverrides, SamplingDefaults, SamplingOverrides};
pub use grammar::Grammar;
pub use jiff::civil::DateTime;
pub use message::{Call, Content, Message, Role};
pub use model::TextModel;
pub use pooling::{Pooler, Pooling};
pub use reply::{Part, Piece, Reasoning, ReplyDecoder, Splitter};
pub use syntax::Syntax;
pub use tokenizer::Tokenizer;
pub use tools::{CallSyntax, MAX_TOOLS, ToolChoice};
