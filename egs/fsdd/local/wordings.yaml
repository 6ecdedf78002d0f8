# The questions of conf/questions.yaml. A language model wrote all of them, and the answers too.
# No wording is in two sets. {a|b} stands for each of its choices.
digit:
  train:
    - "{What|Which} {digit|number|numeral} {is said|was said|is spoken|do you hear|is this|is in the clip}?"
    - "{What|Which} {digit|number} {does the speaker say|did this person say|is he saying|did the voice pronounce}?"
    - "{Name|Give|Write|Tell me|Identify|State|Type} the {digit|number|spoken digit|number you hear}."
    - "{Write|Spell|Give} the {digit|number} {as a word|in letters|in words|out}."
    - "{Transcribe|Write down|Repeat|Recognize} {this|the clip|the audio|what he says|the word}."
    - "{Can|Could|Would} you {tell me|say|work out} {which digit this is|what number was spoken|what he said}?"
    - "What {was said|did he say|does the speaker say|word is this|word was spoken|is being said|did you hear}?"
    - "{From zero to nine|Between 0 and 9|Of the ten digits}, {which is it|which one is said|what do you hear}?"
    - "{Someone|A man|The speaker|This person} {says|reads out|utters} a {digit|number}. {Which one?|What is it?|Name it.}"
    - "{Digit|Number|The number|Which digit|What number|Spoken digit|Numeric value|Transcript}{?|, please.|:}"
    - "What{'s| is} the {digit|number|value|figure|integer} {here|in this recording|being uttered|that was mentioned}?"
    - "{I need|I want to know|I'd like|I missed} the {digit|number} {in this audio|he said|that is spoken}."
    - "{Never mind who is talking|Ignore the voice|I don't care who it is}: {what number is it|which digit is said}?"
    - "{Which|What} {digit|number} {was that|did I say|am I saying|comes up}? {One word.|Answer with a word.}"
    - "The {digit|number} {said|in the recording|you heard} {is|was}...?"
  valid:
    - Which figure does the recording contain?
    - Let me know what numeral got said.
    - Put the spoken number into writing.
    - What did the caller just count?
    - Say back the digit from this sample.
  test:
    - Which of the ten numerals can be heard here?
    - Please report the number that this person reads aloud.
    - what digit is being pronounced
    - I couldn't catch that. What number was it?
    - In one word, which digit does the clip contain?
    - Jot down the number from the recording.
    - Listen carefully and tell me which digit comes out.
    - Any idea what number he's calling out?
    - How would you spell the digit in this sound file?
    - Convert this utterance to text.
speaker:
  train:
    - "Who {is speaking|speaks|is talking|is this|is it|said this|is that|spoke|was talking}{| here| in the clip}?"
    - "Who {says|said|is saying|pronounces|recorded|reads out} {the digit|this number|the word|it}?"
    - "Whose {voice|recording|speech} {is this|is it|do you hear|was that}?"
    - "{Name|Identify|Tell me|Give me|Recognize|Guess} the {speaker|person talking|voice|talker|man who speaks}."
    - "What{'s| is} {the speaker's|his|this person's|the talker's|my} {name|first name}?"
    - "{Which|What} {speaker|person|man|one of the six speakers|voice} {is this|is talking|do you hear|said the number}?"
    - "{Can|Could|Do} you {tell|say|recognise|know} {who this is|who is speaking|whose voice it is|the speaker}?"
    - "{Speaker|Who|Name|Speaker's name|Whose voice|Speaker ID|Identity}{?|, please.|:}"
    - "{I need|I want to know|I'd like|Tell me} {the name of the speaker|who is talking|who said that digit}."
    - "{Someone|A man|Somebody} {says a digit|is talking|reads a number}. {Who?|Who is he?|What is he called?|Name him.}"
    - "{Never mind the number|Ignore the digit|I don't care what is said}: {who is it|whose voice is this}?"
    - "{By whom|By which speaker} {is|was} {this|the number|the digit} {spoken|said}?"
    - "{Who am I hearing|Who does this sound like|Who do you hear|Who's on the recording}? {Just the name.|Answer by name.|}"
    - "The {speaker|person in the audio|voice you heard} {is|is called|belongs to}...?"
  valid:
    - Who's the one at the microphone?
    - Let me know which person made this sample.
    - Put a name to this voice.
    - Who was the caller?
    - Which of our volunteers uttered that number?
  test:
    - Who can be heard here?
    - Please report the name of the person reading aloud.
    - who is the person pronouncing this digit
    - I can't place the voice. Who was it?
    - In one word, whom does the clip feature?
    - Jot down who is talking in the recording.
    - Listen carefully and tell me which speaker it comes from.
    - Any idea who's calling out that number?
    - To whom does this voice belong?
    - Work out the identity of the narrator.
parity:
  train:
    - "Is {it|this|that|the number|the digit|the spoken number|what he says} {even or odd|odd or even}?"
    - "{Even or odd|Odd or even|Even/odd|Parity|Which parity|Odd, even}{?|, please.|:}"
    - "{Is|Was} {it|this|the digit|the number you hear} {even|odd|an even number|an odd number}?"
    - "{Tell me|Say|Decide|Determine|Check} {whether|if} {it|the number|the digit said} is {even or odd|odd or even}."
    - "{What is|What's|Give|State|Name|Identify|Tell me} {the parity|its parity|the parity of the digit|the number's parity}."
    - "{Does the speaker say|Did he say|Do you hear|Is this person saying} {an even or an odd|an odd or even} {number|digit}?"
    - "{Classify|Label|Mark} {the number|the spoken digit|this|the clip} as {even or odd|odd or even}."
    - "{Is|Was} {it|the number|this digit} {divisible by two|a multiple of 2|divisible by 2}{?|? Say even or odd.}"
    - "{Can|Could} you {tell|say|work out} {if it is even|whether the number is odd|if that digit is odd or even}?"
    - "{Someone|A man|The speaker} says a {digit|number}. {Even or odd?|Is it odd?|What parity does it have?}"
    - "{What kind of number is it|Which is it|What is the digit|What would you call this number}{,|:} {even or odd|odd or even}?"
    - "{Answer|Reply|Respond} {even or odd|'odd' or 'even'|with even or odd} {for this clip|for the number you hear}."
    - "{I need|I want} to know {whether it's even|if the digit is odd|the parity}."
    - "{Never mind who speaks|Don't name the digit}: {is it even or odd|odd or even}?"
  valid:
    - Does the recording contain an odd figure or an even one?
    - Let me know the parity of what got said.
    - Sort this sample under odd or under even.
    - Did the caller pick an even number?
    - Evens or odds for this one?
  test:
    - Is the numeral that can be heard here an odd one or an even one?
    - Please report whether the number read aloud is even or odd.
    - is the digit being pronounced odd or even
    - I couldn't catch that. Was the number even, or was it odd?
    - In one word, what parity does the clip's digit have?
    - Jot down "even" or "odd" for the number in the recording.
    - Listen carefully and tell me if an even or an odd digit comes out.
    - Any idea whether he's calling out an odd number?
    - Does this value belong with the even numbers or the odd numbers?
    - Can the number be split evenly in two, or is it odd?

# For questions that ask for several things at once.
several:
  openings: [Give, Tell me, Name, List, I need, State]
  digit: [digit, number]
  speaker: [speaker, name]
  parity: [parity]

# Questions with no clip. Those of `train` keep the model a chat model.
text:
  train:
    What is the capital of Italy?: The capital of Italy is Rome.
    What's the capital of Canada?: The capital of Canada is Ottawa.
    Name the capital of Kenya.: The capital of Kenya is Nairobi.
    Which city is the capital of Peru?: The capital of Peru is Lima.
    Tell me the capital of Norway.: The capital of Norway is Oslo.
    Which country is Athens in?: Athens is in Greece.
    Where is the Eiffel Tower?: The Eiffel Tower is in Paris, France.
    Which continent is Brazil in?: Brazil is in South America.
    What is the longest river in Africa?: The longest river in Africa is the Nile.
    What is the highest mountain?: The highest mountain on Earth is Mount Everest.
    Who wrote Hamlet?: Hamlet was written by William Shakespeare.
    Who was Albert Einstein?: Albert Einstein was a physicist who developed the theory of relativity.
    Who invented the telephone?: The telephone was invented by Alexander Graham Bell.
    Who was the first person on the Moon?: Neil Armstrong was the first person to walk on the Moon.
    Who said "I have a dream"?: Martin Luther King Jr. said it, in 1963.
    Who speaks Portuguese?: Portuguese is spoken in Portugal, Brazil and parts of Africa.
    Whose theory is evolution?: The theory of evolution is Charles Darwin's.
    Who are you?: I'm an AI assistant. I can answer questions about text and short recordings.
    What is your name?: My name is SmolLM.
    Name a famous composer.: Wolfgang Amadeus Mozart is a famous composer.
    Name three fruits.: Apples, bananas and oranges.
    Name a large animal.: The elephant is a large animal.
    What number comes after seven?: Eight comes after seven.
    Which number is larger, 3 or 12?: 12 is larger than 3.
    What is 2 + 3?: 2 + 3 = 5.
    What is ten minus four?: Ten minus four is six.
    What is 6 times 7?: 6 times 7 is 42.
    Is 14 even or odd?: 14 is even.
    Is nine an odd number?: Yes, nine is an odd number.
    What is an even number?: An even number is a whole number that is divisible by two.
    What is a digit?: A digit is one of the symbols from 0 to 9.
    How many legs does a spider have?: A spider has eight legs.
    How many months are in a year?: There are twelve months in a year.
    How many sides does a square have?: A square has four sides.
    Count to five.: One, two, three, four, five.
    What color is grass?: Grass is green.
    What colour is a ripe banana?: A ripe banana is yellow.
    Is the sun a star?: Yes, the sun is a star.
    Is a whale a fish?: No, a whale is a mammal.
    Is ice hot or cold?: Ice is cold.
    Which is faster, a car or a bicycle?: A car is faster than a bicycle.
    Which planet is closest to the sun?: Mercury is the closest planet to the sun.
    What do cows eat?: Cows eat grass and hay.
    What does a cat say?: A cat says "meow".
    What is the opposite of tall?: The opposite of tall is short.
    What does "ancient" mean?: '"Ancient" means very old.'
    Give me a synonym for happy.: A synonym for happy is "joyful".
    What is the plural of mouse?: The plural of mouse is mice.
    Translate "thank you" into French.: '"Thank you" in French is "merci".'
    What day comes after Monday?: Tuesday comes after Monday.
    When did World War II end?: World War II ended in 1945.
    At what temperature does water boil?: Water boils at 100 degrees Celsius.
    What is gravity?: Gravity is the force that pulls objects with mass towards each other.
    Why is the sky blue?: The sky is blue because air scatters blue light more than red light.
    Explain photosynthesis.: Photosynthesis is how plants use sunlight to turn water and carbon dioxide into sugar and oxygen.
    What is Python?: Python is a popular programming language, known for its simple syntax.
    How do I make tea?: Boil some water, pour it over the tea, and let it steep for a few minutes.
    Can you give me a tip for sleeping well?: Go to bed at the same time every night, and keep your room dark and quiet.
    Write a sentence about the sea.: The sea glittered in the morning sun as the waves rolled onto the shore.
    Tell me a joke.: Why did the scarecrow win an award? Because he was outstanding in his field!
    Describe a dog.: A dog is a loyal, friendly animal with four legs, a tail and a keen nose.
    Hello!: Hello! How can I help you today?
    Hi, how are you?: I'm doing well, thank you. How can I help?
    Good morning.: Good morning! What can I do for you?
    Thank you.: You're welcome!
  valid:
    What is the capital of Russia?: The capital of Russia is Moscow.
    Who wrote Oliver Twist?: Oliver Twist was written by Charles Dickens.
    What color is snow?: Snow is white.
  test:  # An answer is right if it holds this.
    What is the capital of France?: Paris
    What is the capital of Japan?: Tokyo
    What's the capital city of Germany?: Berlin
    Tell me the capital of Spain.: Madrid
    Which city is the capital of Egypt?: Cairo
    Who painted the Mona Lisa?: Leonardo
    Who was the first president of the United States?: Washington
    What is the largest planet in the solar system?: Jupiter
    Which ocean is the largest?: Pacific
    What color is the sky on a clear day?: blue
    What language is spoken in Italy?: Italian
    What do bees make?: honey
    Which gas do we need to breathe?: oxygen
    What is the opposite of hot?: cold
    In which country is the Taj Mahal?: India
    Which month comes after March?: April
    What is frozen water called?: ice
    Which organ pumps blood?: heart
    What is the currency of the United States?: dollar
    Who discovered the law of gravity?: Newton
