editing:
  drafters: [suffix]
  temperature: 0
  tokens: 110
  prompts:
    - |
      Rename the variable `total` to `amount` in this function. Reply with the code only.

      def invoice(items, tax_rate, discount=0):
          total = 0
          for item in items:
              if item.quantity > 0:
                  total += item.price * item.quantity
          if discount:
              total -= min(discount, total)
          return round(total * (1 + tax_rate), 2)
    - |
      Change this function to use `const` or `let` in place of `var`. Reply with the code only.

      function groupByLength(words) {
        var groups = new Map();
        for (var word of words) {
          var key = word.trim().length;
          if (!groups.has(key)) groups.set(key, []);
          groups.get(key).push(word.toLowerCase());
        }
        return [...groups.entries()].sort((a, b) => a[0] - b[0]);
      }
    - |
      The ferry leaves the north pier at seven each morning, except on public holidays. Tickets
      bought on board cost two pounds more than those bought ashore. Bicycles travel free, but must
      be tied to the rail on the lower deck. In fog or a strong westerly wind the captain may cancel
      a crossing without notice, and fares are then refunded in full.

      Quote the notice above word for word.
    - |
      Fix the spelling mistakes in this text, and change nothing else:

      Our libary will be closed for repairs from Monday untill the end of the month. Books that are
      due in that time can be left in the box by the side door, and no fines will be charged. The
      reading group will meet at the town hall instead, at its usual hour. We are sory for the
      trouble, and look forward to welcoming you back.
chat:
  drafters: [suffix, draft]
  temperature: 0
  tokens: 56
  prompts:
    - Why is the sky blue?
    - I have a job interview tomorrow and I am nervous. Any advice?
    - What should I see on a weekend in Lisbon?
    - Explain the difference between a process and a thread.
unpredictable:
  drafters: [suffix, draft]
  temperature: 1.8
  tokens: 56
  prompts:
    - Write a surreal poem that uses no word twice.
    - Invent twenty strange names for colours.
16 streams:
  drafters: [suffix, draft]
  temperature: 0.7
  tokens: 32
  together: true
  prompts:
    - Why do leaves fall?
    - Suggest a name for a bakery, and say why.
    - How does a bicycle stay upright?
    - Write a note to a noisy neighbour.
    - What is inflation?
    - Tell a story about a lost key.
    - How do I learn to swim?
    - Describe the moon to a child.
    - What makes bread rise?
    - Plan a cheap birthday party.
    - Why do cats purr?
    - Compare tea and coffee.
    - How do vaccines work?
    - Give tips for sleeping well.
    - What was the printing press?
    - Explain recursion.
