use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use super::threads;
use crate::check::{self, Operand};
use crate::{Batch, Candidate, MAX_CANDIDATES, Result, embedded, params};

cuda_export!(PlaceKernel = "place_drafts"(params: params::PlaceDraftsParams));
cuda_export!(ClusterKernel = "best_in_clusters"(params: params::ClusterParams));
cuda_export!(PathKernel = "select_path"(params: params::SelectPathParams));

const THREADS: u32 = 1024;

/// The tokens that the rows of a drafter's head stand for.
#[derive(Debug)]
pub enum HeadTokens {
    /// So many first ones.
    First(u32),
    /// One for each row.
    Listed(DeviceBuffer<u32>),
}

/// The operands of [`Guesses::place`].
#[derive(Debug)]
pub struct Placement<'a> {
    /// Rows of the head.
    pub guesses: &'a DeviceBuffer<u32>,
    /// For each, the row of the tails that it was made in. Any other number leaves it out.
    pub origins: &'a DeviceBuffer<u32>,
    /// How many rows after that its draft lies.
    pub distance: u32,
    /// What the guesses stand for.
    pub head: &'a HeadTokens,
    /// The model's tokens.
    pub vocabulary: u32,
    /// For each row of the tails, its row in the step.
    pub tail_rows: &'a DeviceBuffer<u32>,
    /// The tokens of the tails.
    pub tail_tokens: &'a mut DeviceBuffer<u32>,
    /// Those of the step.
    pub tokens: &'a mut DeviceBuffer<u32>,
}

/// A vocabulary in equal parts.
#[derive(Debug)]
pub struct Clusters {
    /// The tokens of each in turn.
    pub members: DeviceBuffer<u32>,
    /// How many there are.
    pub count: usize,
    /// How many of the best are searched.
    pub kept: usize,
}

/// Adds `dot(previous[last] * context, next[token])` to the logits of a row's best tokens.
#[derive(Debug)]
pub struct Codebooks {
    /// A row for each token.
    pub previous: DeviceBuffer<bf16>,
    /// The same.
    pub next: DeviceBuffer<bf16>,
    /// How many tokens are looked at.
    pub kept: usize,
}

/// Turns a drafter's logits into the tokens of a step.
#[derive(Clone, Debug)]
pub struct Guesses {
    place: TypedKernel<PlaceKernel>,
    cluster: TypedKernel<ClusterKernel>,
    path: TypedKernel<PathKernel>,
}

impl HeadTokens {
    /// The rows that stand for any.
    pub fn count(&self) -> usize {
        match self {
            Self::First(count) => *count as usize,
            Self::Listed(tokens) => tokens.len(),
        }
    }

    fn params(&self, stream: &Stream) -> Result<params::HeadTokens> {
        let listed = if let Self::Listed(tokens) = self { Some(tokens) } else { None };
        let count = check::count("the rows of the head", self.count())?;
        Ok(params::HeadTokens { tokens: params::optional(stream, listed)?, count })
    }
}

impl Guesses {
    /// Loads the kernels, which serve every shape.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self {
            place: embedded::load_dependent(compiler, &embedded::GUESSES, "place_drafts")?,
            cluster: embedded::load_dependent(compiler, &embedded::GUESSES, "best_in_clusters")?,
            path: embedded::load_dependent(compiler, &embedded::GUESSES, "select_path")?,
        })
    }

    /// Enqueues the writing of each guess's token. One that stands for none gives token 0.
    pub fn place(&self, stream: &Stream, placement: &mut Placement) -> Result<()> {
        let Placement {
            guesses,
            origins,
            distance,
            head,
            vocabulary,
            tail_rows,
            tail_tokens,
            tokens,
        } = placement;
        let (count, choices) =
            (Operand("guesses", guesses).rows(1)?, Operand("tail_rows", tail_rows).rows(1)?);
        Operand("origins", origins).has_shape(count, 1)?;
        Operand("tail_tokens", tail_tokens).has_shape(choices, 1)?;
        let params = params::PlaceDraftsParams {
            guesses: stream.pointer(guesses)?,
            origins: stream.pointer(origins)?,
            head: head.params(stream)?,
            tail_tokens: stream.pointer_mut(tail_tokens)?,
            tail_rows: stream.pointer(tail_rows)?,
            rows: Operand("tokens", tokens).rows(1)?,
            tokens: stream.pointer_mut(tokens)?,
            count,
            choices,
            distance: *distance,
            vocabulary: *vocabulary,
        };
        let written = [Operand("tokens", tokens), Operand("tail_tokens", tail_tokens)];
        for read in [Operand("origins", origins), Operand("tail_rows", tail_rows)] {
            written.iter().try_for_each(|it| it.is_apart_from(&read).map(drop))?;
        }
        // SAFETY: thread g reads guess g, and bounds the rows that it finds in lists which it does not write.
        Ok(unsafe { self.place.launch(stream, threads(count), (params,)) }?)
    }

    /// Enqueues the search for each row's best logit, within the clusters that a sampler has listed as `best`.
    pub fn search_clusters(
        &self,
        stream: &Stream,
        (logits, best): (&DeviceBuffer<bf16>, &DeviceBuffer<Candidate>),
        clusters: &Clusters,
        guesses: &mut DeviceBuffer<u32>,
    ) -> Result<()> {
        let (rows, count) = (
            Operand("guesses", guesses).rows(1)?,
            check::count("the number of clusters", clusters.count)?,
        );
        let size = Operand("members", &clusters.members).rows(count)?;
        Operand("logits", logits)
            .has_shape(rows, check::count("the vocabulary", clusters.members.len())?)?;
        check::count(
            "the number of tokens that are searched",
            clusters.kept.saturating_mul(size as usize),
        )?;
        let params = params::ClusterParams {
            logits: stream.pointer(logits)?,
            candidates: listed(stream, best, rows, clusters.kept)?,
            members: stream.pointer(&clusters.members)?,
            guesses: stream.pointer_mut(guesses)?,
            kept: clusters.kept as u32,
            clusters: count,
            size,
        };
        // SAFETY: block r touches row r, and bounds each cluster and token.
        Ok(unsafe { self.cluster.launch(stream, embedded::blocks(rows, THREADS, 0), (params,)) }?)
    }

    /// Enqueues the choice among the `best` of each row after a sequence's first, given the token before it. That of
    /// the first is in `tokens`, which may [refer](crate::Embedding::sampled) to `sampled`.
    pub fn select_path(
        &self,
        stream: &Stream,
        (batch, tokens, sampled): (&Batch, &DeviceBuffer<u32>, &DeviceBuffer<u32>),
        (best, contexts): (&DeviceBuffer<Candidate>, &DeviceBuffer<bf16>),
        (codebooks, head): (&Codebooks, &HeadTokens),
        guesses: &mut DeviceBuffer<u32>,
    ) -> Result<()> {
        let batch = batch.params(stream, 0)?;
        let rank = Operand("contexts", contexts).rows(batch.rows)?;
        let vocabulary = Operand("previous", &codebooks.previous).rows(rank)?;
        Operand("next", &codebooks.next).has_shape(vocabulary, rank)?;
        Operand("tokens", tokens).has_shape(batch.rows, 1)?;
        Operand("guesses", guesses).has_shape(batch.rows, 1)?;
        let params = params::SelectPathParams {
            batch,
            candidates: listed(stream, best, batch.rows, codebooks.kept)?,
            head: head.params(stream)?,
            contexts: stream.pointer(contexts)?,
            previous: stream.pointer(&codebooks.previous)?,
            next: stream.pointer(&codebooks.next)?,
            tokens: stream.pointer(tokens)?,
            sampled: stream.pointer(sampled)?,
            guesses: stream.pointer_mut(guesses)?,
            sampled_count: Operand("sampled", sampled).rows(1)?,
            kept: codebooks.kept as u32,
            rank,
            vocabulary,
        };
        // SAFETY: a block touches one sequence's rows, if the buffers have them, and bounds each token.
        Ok(unsafe {
            self.path.launch(stream, embedded::blocks(batch.count, THREADS, 0), (params,))
        }?)
    }
}

/// The lists of so many `rows`, each of which has the first `kept`.
fn listed(
    stream: &Stream,
    best: &DeviceBuffer<Candidate>,
    rows: u32,
    kept: usize,
) -> Result<*const u32> {
    check::at_most("the number of candidates", kept, MAX_CANDIDATES)?;
    Operand("candidates", best).has_shape(rows, MAX_CANDIDATES as u32)?;
    Ok(stream.pointer(best)?.cast())
}
