mod bank;
mod gathered;
mod grouping;
mod operands;
mod route;
mod sorted;
mod spec;

pub use bank::ExpertBank;
pub use gathered::{MxFp8Gathered, MxFp8GatheredOperands, MxFp8GatheredSpec};
use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, Turns, bf16};
pub use mircuda_types::Weighting;
pub use operands::{ExpertChoice, ExpertMlpOperands, Routing};
pub use route::{Router, RouterOperands, RouterSettings, SharedExpert, SigmoidRanking};
use sorted::Sorter;
pub use spec::ExpertsSpec;
use spec::Routed;

use crate::check::{self, Operand};
use crate::linear::vector::VectorWork;
use crate::{Epilogue, GatedActivation, NormWeight, NormedOutput, Result, RmsNorm, params};

/// A block of the kernels for one token has a thread for each of this many experts.
const MAX_RANKED_EXPERTS: u32 = 256;

/// Products with the experts that each token selected, on banks of any encoding.
///
/// A few tokens each read their own experts, in one launch a product. More are first sorted by
/// expert on the device. An expert outside its bank is never read, and makes the next
/// synchronization fail. One `Experts` serves every layer that fits its spec.
#[derive(Debug)]
pub struct Experts {
    spec: ExpertsSpec,
    router: Router,
    sorter: Sorter,
    turns: Turns,
    norm: RmsNorm,
}

impl Experts {
    /// Loads the kernels that sort, and allocates their scratch.
    pub fn prepare(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        spec: ExpertsSpec,
    ) -> Result<Self> {
        let sorter = Sorter::prepare(compiler, pool, stream, spec)?;
        let (router, norm) = (Router::compile(compiler)?, RmsNorm::compile(compiler)?);
        Ok(Self { spec, router, sorter, turns: Turns::new(), norm })
    }

    /// Makes a token's result the same bits whatever other tokens are beside it. Even one token is
    /// then sorted.
    #[must_use]
    pub fn with_deterministic(mut self, is_deterministic: bool) -> Self {
        self.sorter.is_deterministic = is_deterministic;
        self
    }

    /// Enqueues each token's row times each of its experts, into a row for each assignment. A gated
    /// bank gives its `activation`, or without one its gate values and then its up values.
    pub fn project(
        &mut self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        selected: &DeviceBuffer<u32>,
        bank: &ExpertBank,
        activation: Option<GatedActivation>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (source, epilogue) = (
            Operand("input", input),
            activation.into_iter().fold(Epilogue::new(), Epilogue::with_activation),
        );
        let width = self.check_bank(bank, epilogue)?;
        let routed = self.check_assignments(
            stream,
            source.rows(bank.layout().columns())?,
            selected,
            None,
            bank,
        )?;
        Operand("output", output).has_shape(routed.count(), width)?.is_apart_from(&source)?;
        let streams = self.should_stream(routed, input, &[bank]);
        if streams && let Some(plan) = bank.plan_project(routed, false) {
            let rows = (output, routed.count());
            let work = routed_work(stream, routed, bank, epilogue, (input, None), rows)?;
            // SAFETY: the operands were just checked against the bank.
            return unsafe { bank.stream_project(stream, plan, work) };
        }
        // SAFETY: the operands were just checked against the bank and the spec.
        self.turns.take(stream, || unsafe {
            let rows = (input, params::ROW_OF_TOKEN, None);
            let mut sorted = self.sorter.sort(stream, routed, rows, &[(bank, epilogue)])?;
            sorted.multiply(bank, epilogue)?;
            sorted.scatter(width, output)
        })
    }

    /// Enqueues each assignment's row times its expert, and the weighted sum of each token's results
    /// in a fixed order. `epilogue` may have a scale and a residual.
    pub fn reduce(
        &mut self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        routing: Routing,
        bank: &ExpertBank,
        epilogue: Epilogue,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (source, routed) =
            (Operand("input", input), self.check_sum(stream, routing, bank, epilogue, output)?);
        source.has_shape(routed.count(), bank.layout().columns())?;
        Operand("output", output).is_apart_from(&source)?;
        let streams = self.should_stream(routed, input, &[bank]);
        if streams && let Some(plan) = bank.plan_reduce(routed) {
            let rows = (output, routed.tokens);
            let work = routed_work(stream, routed, bank, epilogue, (input, None), rows)?;
            // SAFETY: the operands were just checked against the bank.
            return unsafe { bank.stream_reduce(stream, plan, work) };
        }
        // SAFETY: the operands were just checked against the bank and the spec.
        self.turns.take(stream, || unsafe {
            let rows = (input, params::ROW_OF_ASSIGNMENT, None);
            let mut sorted = self.sorter.sort(stream, routed, rows, &[(bank, Epilogue::new())])?;
            sorted.multiply(bank, Epilogue::new())?;
            sorted.combine(bank.layout(), epilogue, output, NormedOutput::NONE)
        })
    }

    /// Enqueues a norm, [`project`](Self::project) and [`reduce`](Self::reduce), with one sort or none.
    pub fn mlp(&mut self, stream: &Stream, operands: &mut ExpertMlpOperands) -> Result<()> {
        let ExpertMlpOperands {
            input,
            norm,
            ref mut choice,
            gate_up,
            activation,
            down,
            epilogue,
            ref mut output,
            ref mut normed,
        } = *operands;
        let (source, gating) =
            (Operand("input", input), Epilogue::new().with_activation(activation));
        let (width, routed) = (
            self.check_bank(gate_up, gating)?,
            self.check_sum(stream, choice.routing(), down, epilogue, output)?,
        );
        let fits = width == down.layout().columns()
            && gate_up.layout().matrices() == down.layout().matrices();
        check::require(
            fits,
            "the down bank",
            down.layout(),
            format_args!("made for {}", gate_up.layout()),
        )?;
        source.has_shape(routed.tokens, gate_up.layout().columns())?;
        // Asked before the outputs are noted as written, since they may be the input.
        let is_input_early = stream.is_settled(input);
        let normed_params =
            NormedOutput::params(normed.as_mut(), stream, output, down.layout().outputs())?;

        let plan = || gate_up.plan_project(routed, norm.is_some()).zip(down.plan_reduce(routed));
        let plans = self.should_stream(routed, input, &[gate_up, down]).then(plan).flatten();
        let route = self.choose(stream, choice, routed, plans.is_some())?;
        if let Some((first_plan, second_plan)) = plans {
            let mut activated = self.sorter.scratch(routed.count() as usize * width as usize)?;
            let mut first = routed_work(
                stream,
                routed,
                gate_up,
                gating,
                (input, norm),
                (&mut activated, routed.count()),
            )?;
            let mut second = routed_work(
                stream,
                routed,
                down,
                epilogue,
                (&activated, None),
                (output, routed.tokens),
            )?;
            // Logits from before another product let experts load while that one still runs.
            let is_early = route.is_some()
                && matches!(choice, ExpertChoice::FromLogits(it) if stream.is_settled(it.logits));
            (first.route, first.is_routed_early) = (route, is_early);
            first.is_input_early = is_input_early;
            (second.route, second.is_routed_early) = (route, true);
            // SAFETY: the operands were just checked against both banks. The first kernel waits for
            // the routing before it lets the second start. Any logits give experts in range.
            self.turns.take(stream, || unsafe {
                gate_up.stream_project(stream, first_plan, first)?;
                down.stream_reduce(stream, second_plan, second)
            })?;
            return normed.as_mut().map_or(Ok(()), |normed| {
                self.norm.execute(stream, output, normed.norm, normed.values)
            });
        }
        // SAFETY: the operands were just checked against both banks and the spec.
        self.turns.take(stream, || unsafe {
            let rows = (input, params::ROW_OF_TOKEN, norm);
            let products = [(gate_up, gating), (down, Epilogue::new())];
            let mut sorted = self.sorter.sort(stream, routed, rows, &products)?;
            sorted.multiply(gate_up, gating)?;
            sorted.prepare_for(down)?;
            sorted.multiply(down, Epilogue::new())?;
            sorted.combine(down.layout(), epilogue, output, normed_params)
        })
    }

    /// Enqueues the router if there is one, or else returns it for the vector kernels to run.
    fn choose(
        &self,
        stream: &Stream,
        choice: &mut ExpertChoice,
        routed: Routed,
        streams: bool,
    ) -> Result<Option<params::RouteParams>> {
        let ExpertChoice::FromLogits(operands) = choice else {
            return Ok(None);
        };
        let (assignments, shared) = (operands.settings.assignments(), operands.settings.shared);
        let logits = routed.assignments.experts - u32::from(shared == Some(SharedExpert::Plain));
        Operand("logits", operands.logits).has_shape(routed.tokens, logits)?;
        let route = operands.check(stream)?.0;
        Operand("selected", operands.selected).has_shape(routed.tokens, assignments as u32)?;
        if streams && route.experts <= MAX_RANKED_EXPERTS {
            return Ok(Some(route));
        }
        // SAFETY: these parameters were just checked, for this many tokens.
        unsafe { self.router.launch(stream, route, routed.tokens) }.map(|()| None)
    }

    fn should_stream(
        &self,
        routed: Routed,
        input: &DeviceBuffer<bf16>,
        banks: &[&ExpertBank],
    ) -> bool {
        let params::Assignments { selections, experts, .. } = routed.assignments;
        let bytes = banks.iter().map(|bank| bank.layout().bytes() / experts as usize).sum();
        grouping::should_stream(routed.tokens, selections, experts, bytes)
            && !self.sorter.is_deterministic
            && input.is_aligned_to(16)
    }

    /// Returns the width of the product's rows.
    fn check_bank(&self, bank: &ExpertBank, epilogue: Epilogue) -> Result<u32> {
        let (layout, width) = (bank.layout(), epilogue.window(bank.layout()).row_width);
        epilogue.check(layout)?;
        check::require(
            layout.is_gated() || !epilogue.has_activation(),
            "the bank",
            layout,
            "gated, for an activation",
        )?;
        check::at_most("the number of experts", layout.matrices(), self.spec.experts as usize)?;
        check::at_most(
            "the width of an expert",
            width.max(layout.input_features()),
            self.spec.width as usize,
        )?;
        Ok(width as u32)
    }

    /// Checks all but the input of a weighted sum.
    fn check_sum(
        &self,
        stream: &Stream,
        routing: Routing,
        bank: &ExpertBank,
        epilogue: Epilogue,
        output: &DeviceBuffer<bf16>,
    ) -> Result<Routed> {
        let is_linear = epilogue.is_linear() && !bank.layout().is_gated();
        check::require(
            is_linear,
            "a sum of experts",
            "gated, capped or in a part of its rows",
            "plain, but for a scale and a residual",
        )?;
        let tokens = Operand("output", output).rows(self.check_bank(bank, epilogue)?)?;
        self.check_assignments(stream, tokens, routing.selected, Some(routing.weights), bank)
    }

    fn check_assignments(
        &self,
        stream: &Stream,
        tokens: u32,
        selected: &DeviceBuffer<u32>,
        weights: Option<&DeviceBuffer<f32>>,
        bank: &ExpertBank,
    ) -> Result<Routed> {
        check::at_most("the number of tokens", tokens as usize, self.spec.tokens as usize)?;
        let selections = Operand("selected", selected).rows(tokens)?;
        check::at_most(
            "the number of selections",
            selections as usize,
            self.spec.selections as usize,
        )?;
        if let Some(weights) = weights {
            Operand("weights", weights).has_shape(tokens, selections)?;
        }
        let assignments = params::Assignments {
            selected: stream.pointer(selected)?,
            weights: params::optional(stream, weights)?,
            fault: stream.context().fault_flag(),
            selections,
            experts: bank.layout().matrices() as u32,
        };
        Ok(Routed { assignments, tokens })
    }
}

fn routed_work(
    stream: &Stream,
    routed: Routed,
    bank: &ExpertBank,
    epilogue: Epilogue,
    (input, norm): (&DeviceBuffer<bf16>, Option<&NormWeight>),
    (output, rows): (&mut DeviceBuffer<bf16>, u32),
) -> Result<VectorWork> {
    let product = bank.weight().product(stream, epilogue, input, output, rows)?;
    let norm = NormWeight::params(norm, stream, bank.layout().columns())?;
    Ok(VectorWork { assignments: Some(routed.assignments), ..VectorWork::new(product, norm) })
}
